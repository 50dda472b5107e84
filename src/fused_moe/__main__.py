import sys

from fused_moe.cli.main import main

sys.exit(main())
