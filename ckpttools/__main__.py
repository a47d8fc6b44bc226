from ckpttools.cli import main

main()
