from epconfig.cli import main

main(prog_name="epconfig")
