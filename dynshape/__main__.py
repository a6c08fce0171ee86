from dynshape._cli import main

raise SystemExit(main())
