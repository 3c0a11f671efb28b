import sys

from tensorbackend.cli import main

sys.exit(main())
