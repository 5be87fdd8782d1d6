from gradvitals_collector.cli import main

main(prog_name="gradvitals")
