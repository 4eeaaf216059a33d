# One of several workers that share a machine's cores.
providers: [cpu]
cpus_shared_by: 4
cache_dir: .cache                   # later starts load the optimized graph

session:
  intra_op_num_threads: auto        # the default takes every core, in every worker
  graph_optimization_level: all
  entries:
    session.intra_op.allow_spinning: false  # leave idle cores to the other workers
