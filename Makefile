PYTHON ?= python3
TARGET := $(or $(CARGO_TARGET_DIR),target)
# A folder of public data sets for the tests that compare with pandas: see docs/development.md.
TEST_DATA ?= ../shared/data
# Arguments for benches/run.py, such as the names of the sections to run.
BENCH ?=

RUNNABLE_HERE = $(strip $(if $(wildcard $(TEST_DATA)/housing.data),real_files::) $(if $(wildcard /dev/nvidiactl),on_a_gpu))

# For release builds. The benchmark has a section that needs FEATURES=cluster.
FEATURES ?=

# Expands to a shell command that sets `python` to an interpreter with these requirements.
with = python="$$($(PYTHON) scripts/set_up.py python $(1))"

# Builds the Python package in place, and installs it for that interpreter.
develop = VIRTUAL_ENV="$${python%/bin/python}" "$$python" -m maturin develop $(1)

.PHONY: demo test test-rust test-python test-arm lint doc bench reproduce dist release-check gpu-kit fuzz libtorch release

demo: libtorch
	cargo build --locked --release --bin colfeed --example make_wide_csv
	test -f "$(TARGET)/demo.csv" || { rm -f "$(TARGET)/demo.partial" \
		&& "$(TARGET)/release/examples/make_wide_csv" "$(TARGET)/demo.partial" \
		&& mv "$(TARGET)/demo.partial" "$(TARGET)/demo.csv"; }
	"$(TARGET)/release/colfeed" train sql/wide_no_leak.sql --table "data=$(TARGET)/demo.csv" \
		--batch-size 100 --shuffle-window 10000 --epochs 5 --device auto

test: test-rust test-python

# Both are built with the cluster, because that feature changes DataFusion's build too.
# A test that needs the public data or a GPU shows as ignored, and is run afterwards where it can be.
test-rust: libtorch
	$(call with,tests/requirements.txt) && export COLFEED_TEST_PYTHON="$$python" COLFEED_TEST_DATA="$(abspath $(TEST_DATA))" \
		&& cargo test --locked --features cluster \
		$(if $(RUNNABLE_HERE),&& cargo test --locked --features cluster --test all -- --ignored $(RUNNABLE_HERE))

test-python:
	$(call with,tests/requirements.txt) && $(call develop,--features cluster) \
		&& COLFEED_TEST_DATA="$(abspath $(TEST_DATA))" COLFEED_TEST_WEED="$$($(PYTHON) scripts/set_up.py seaweedfs)" "$$python" -m pytest

# The parser's tests on 64-bit ARM. Any other machine needs Debian's gcc-aarch64-linux-gnu and qemu-user.
ARM := aarch64-unknown-linux-gnu
ARM_CRATES := --locked --target $(ARM) --package colfeed-csv --package colfeed-tensor
ifneq ($(shell uname -m),aarch64)
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER = aarch64-linux-gnu-gcc
test-arm: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER = qemu-aarch64 -L /usr/aarch64-linux-gnu
endif
test-arm:
	test -d "$$(rustc --print target-libdir --target $(ARM))" || rustup target add $(ARM)
	cargo clippy $(ARM_CRATES) --all-targets -- -D warnings
	cargo test $(ARM_CRATES) --profile emulated --lib

lint: libtorch doc
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/fuzz_targets/*.rs
	cargo clippy --locked --all-targets --features cluster -- -D warnings
	cargo clippy --locked --package colfeed --package colfeed-python --no-default-features -- -D warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml -- -D warnings
	$(call with,tests/requirements.txt) && "$$python" -m ruff check && "$$python" -m ruff format --check \
		&& "$$python" -m mypy

# It needs no libtorch. With the cluster, it shares its checks of DataFusion with clippy.
doc:
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --package colfeed --lib --features cluster,doc-only

bench: release
	$(call with,benches/requirements.txt) && $(call develop,--release --features "$(FEATURES)") \
		&& "$$python" benches/run.py --chart docs/benchmark.svg \
		--colfeed "$(TARGET)/release/colfeed" --folder "$(TARGET)/bench-data" --data "$(TEST_DATA)" $(BENCH)

reproduce: release
	$(if $(MNIST),,$(error Set MNIST to a folder with MNIST's four IDX files))
	$(call with,benches/requirements.txt) && "$$python" benches/reproduce.py \
		--colfeed "$(TARGET)/release/colfeed" --folder "$(TARGET)/bench-data" --data "$(TEST_DATA)" --mnist "$(MNIST)"

# A source distribution, and a wheel for every Linux that PyTorch's own wheels run on: glibc 2.28 and later.
dist:
	rm -f dist/colfeed-*
	python="$$($(PYTHON) scripts/set_up.py tools scripts/requirements.txt)" && export PATH="$${python%/python}:$$PATH" \
		&& maturin sdist --out dist \
		&& maturin build --out dist --release --features cluster --zig --compatibility manylinux_2_28 \
		&& auditwheel show dist/colfeed-*.whl

# CHECKS picks some of the parts that scripts/release_check.py lists.
release-check: dist
	CARGO_TARGET_DIR="$(abspath $(TARGET))" COLFEED_TEST_DATA="$(abspath $(TEST_DATA))" $(PYTHON) scripts/release_check.py $(CHECKS)

# All that benches/gpu/check.py needs on a machine that has only PyTorch 2.11 and numpy.
gpu-kit: libtorch
	cargo build --locked --release --example gpu_probe
	$(call with,tests/requirements.txt) && $(call develop,--release)
	rm -rf dist/gpu-kit && mkdir -p dist/gpu-kit
	cp -r python/colfeed benches/gpu/*.py dist/gpu-kit
	strip -o dist/gpu-kit/gpu_probe "$(TARGET)/release/examples/gpu_probe"
	tar -C dist --exclude __pycache__ -cJf dist/gpu-kit.tar.xz gpu-kit

# Needs `cargo install --locked cargo-fuzz`. Its sanitizer flags are unstable, hence RUSTC_BOOTSTRAP.
FUZZ_SECONDS ?= 600
fuzz:
	RUSTC_BOOTSTRAP=1 cargo fuzz run parser -- -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -dict=fuzz/csv.dict

release: libtorch
	cargo build --locked --release --features "$(FEATURES)"

libtorch:
	$(PYTHON) scripts/set_up.py libtorch
