from calmon.cli import main

main()
