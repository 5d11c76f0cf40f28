import sys

from paring.cli.main import main

sys.exit(main())
