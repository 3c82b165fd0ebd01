raise SystemExit("This tree is built with `pip install -e . --no-build-isolation`, or with forge.")
