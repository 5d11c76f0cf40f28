import sys

from paring.app.cli import main

sys.exit(main())
