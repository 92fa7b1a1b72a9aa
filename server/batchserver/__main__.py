import sys

from batchserver.cli import main

sys.exit(main())
