from advms.cli import main

main(prog_name="advms")
