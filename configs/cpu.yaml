# One of several workers that share a machine's cores.
providers: [cpu]

session:
  intra_op_num_threads: 2           # the default takes every core, in every worker
  graph_optimization_level: all
  entries:
    session.intra_op.allow_spinning: false  # leave idle cores to the other workers
