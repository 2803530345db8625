from relight.cli import main

raise SystemExit(main())
