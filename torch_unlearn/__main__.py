from torch_unlearn.cli.main import main

raise SystemExit(main())
