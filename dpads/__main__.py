from dpads.commands import main

main(prog_name="dpads")
