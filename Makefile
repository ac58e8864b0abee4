BIN := .venv/bin
READY := .venv/has-dev

.PHONY: demo test lint benchmark validate notebooks

demo: .venv/has-benchmark
	$(BIN)/python -m pymc_biwls.benchmark --cases pima --samplers biwls metropolis --seeds 1

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/has-benchmark
	$(BIN)/python -m pymc_biwls.benchmark

validate: $(READY)
	$(BIN)/pytest -q -n 2 -m long
	$(BIN)/python -m tests.validation.calibration
	$(BIN)/python -m tests.validation.calibration --sampled --output benchmark-results/sampled \
		--models logistic "rare event" count ordinal mixed
	$(BIN)/python -m tests.validation.sweep
	$(BIN)/python -m tests.validation.gallery
	$(BIN)/python -m tests.validation.long_nuts

notebooks: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

.venv/has-%: pyproject.toml .python-version
	sh .ci/environment $*
	touch $@
