from viewgraph.cli.main import main

raise SystemExit(main())
