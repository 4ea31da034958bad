from streamgrid.cli import main

main()
