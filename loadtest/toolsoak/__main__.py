from toolsoak.cli import main

main()
