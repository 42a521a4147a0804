# `make demo` and `make test` set up all that they need on Debian or Ubuntu.

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(CURDIR)/build/rust/current/bin:$(PATH):$(HOME)/.cargo/bin
export SFI_CACHE_DIR ?= $(CURDIR)/build/cache

# The same profile as the wheel's build, so that its compiled crates serve again.
CRATES := --release --locked --workspace --exclude sfi-python
PIP := "$(VENV)/bin/pip" --quiet --disable-pip-version-check
PYTEST := "$(VENV)/bin/pytest" --numprocesses auto --dist worksteal
# Clippy links nothing, and naming a libFuzzer saves compiling one.
NO_LIBFUZZER := CUSTOM_LIBFUZZER_PATH=/dev/null/libfuzzer.a

.PHONY: demo test test-long csmith census bench lint install wheels setup setup-test
.NOTPARALLEL:

demo: install
	"$(VENV)/bin/python" demo/demo.py

test: setup-test install
	cargo test $(CRATES); rust=$$?; $(PYTEST) && exit $$rust

test-long: setup-test install
	$(PYTEST) --long --ignore tests/test_csmith.py

csmith: setup-test install
	$(PYTEST) --long tests/test_csmith.py

# CENSUS takes options, such as `--sample 20`.
census: install
	PYTHONPATH=scripts "$(VENV)/bin/python" -m census $(CENSUS)

bench: setup-test install
	"$(VENV)/bin/sfi-bench" --work build/bench --output build/bench/results

# GNU Make before 4.4 looks for a simple command in the PATH that it started with, hence `env`.
lint: setup-test
	env cargo fmt --all --check
	env cargo clippy --locked --workspace --all-targets -- -D warnings
	env cargo fmt --manifest-path fuzz/Cargo.toml --check
	env $(NO_LIBFUZZER) cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	env rustfmt --edition 2024 --check $$(find examples/builds -name '*.rs')
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/mypy"

# pip would keep an older build that has the same version. The second command adds the dependencies.
install: wheels
	$(PIP) install --force-reinstall --no-deps dist/sfi-*.whl
	$(PIP) install dist/sfi-*.whl

wheels: setup
	@echo "Building the wheels in dist/. The first time takes a few minutes."
	rm -f dist/sfi-*.whl dist/sfi_runtime-*.whl
	$(PIP) wheel --no-deps --wheel-dir dist .
	$(PIP) install "wheel>=0.40"
	"$(VENV)/bin/python" scripts/runtime_wheel.py dist/sfi-*.whl

setup:
	scripts/setup.sh scripts/packages-build.txt
	test -x "$(VENV)/bin/pip" || python3 -m venv "$(VENV)"

setup-test: setup
	scripts/setup.sh scripts/packages-test.txt
	scripts/unpack_glibc.sh trixie
	scripts/unpack_glibc.sh bullseye libgcc-10-dev libstdc++-10-dev || echo "Not every mirror still has Debian 11."
	$(PIP) install "pip>=25.1"
	$(PIP) install --group dev
