# Each target sets up a virtual environment of its own, and needs only Python 3.11 or later.
PYTHON ?= python3

.PHONY: demo test test-slow lint docs clean

demo: .venv-demo/ready
	rm -rf .demo
	.venv-demo/bin/python examples/flight_data.py .demo/flights
	.venv-demo/bin/dstream run examples/flight_delays.py --checkpoint .demo/checkpoint --finish -- .demo/flights .demo/delays

test: .venv-test/ready
	.venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not slow'

test-slow: .venv-test/ready .venv-tpch/ready
	.venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m slow

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

docs: .venv-docs/ready
	.venv-docs/bin/mkdocs build --strict

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

# TPC-H's generator needs a DuckDB of its own.
.venv-tpch/ready:
	$(PYTHON) -m venv .venv-tpch
	.venv-tpch/bin/python -m pip install --quiet --disable-pip-version-check duckdb==1.5.5 duckdb-extension-tpch==1.5.5
	touch $@

clean:
	rm -rf .demo build .venv-*
