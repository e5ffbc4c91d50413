# `make demo` and `make test` work on a fresh Debian or Ubuntu machine that has Rust. Cargo runs as
# the user who owns the checkout; only apt, the demo and the tests run as root, through sudo.

# Cargo's feature flags for everything built here.
FEATURES ?= --features byway-cli/guard,byway-cli/pci

BUILD_PACKAGES := gcc libc6-dev
BUILD_PACKAGES += $(if $(FEATURES),clang libclang-dev libelf-dev zlib1g-dev pkg-config)
DEMO_PACKAGES := $(BUILD_PACKAGES) e2fsprogs mount util-linux
TEST_PACKAGES := $(DEMO_PACKAGES) g++ xfsprogs dpkg-dev git systemd
TEST_PACKAGES += qemu-utils cryptsetup-bin btrfs-progs quota
TEST_PACKAGES += fio rocksdb-tools libwiredtiger-dev sqlite3 python3 liburing2
TEST_PACKAGES += clang libclang-dev libelf-dev zlib1g-dev pkg-config
TEST_PACKAGES += qemu-system-x86 busybox-static kmod xz-utils

CARGO ?= cargo
ifneq ($(shell id -u),0)
  # Empty if there is no sudo, or with `make SUDO=`: then what needs root is skipped.
  SUDO ?= $(shell command -v sudo)
else ifneq ($(SUDO_USER),)
  # Under `sudo make`, Rust is the calling user's, and the build should be too.
  CALLER_HOME := $(shell getent passwd '$(SUDO_USER)' | cut -d: -f6)
  AS_CALLER = sudo -u '$(SUDO_USER)' -H env 'CARGO_TARGET_DIR=$(TARGET)' 'PATH=$(CALLER_HOME)/.cargo/bin:$(PATH)'
  RUN_TESTS_AS_ROOT := sudo
endif
ifneq ($(words $(CURDIR)),1)
  # libbpf cannot be built under a path with a space.
  export CARGO_TARGET_DIR ?= $(or $(CALLER_HOME),$(HOME))/.cache/byway/target
endif
TARGET := $(or $(CARGO_TARGET_DIR),target)
CARGO := $(AS_CALLER) $(CARGO)
RUN_TESTS_AS_ROOT ?= $(SUDO)
# Cargo starts each test program through this. sudo drops the library path, which a macro crate's tests need.
AS_ROOT := ["sh", "-c", "exec $(RUN_TESTS_AS_ROOT) -EH env LD_LIBRARY_PATH=\"$$LD_LIBRARY_PATH\" \"$$@\"", "-"]
RUNNER := $(if $(RUN_TESTS_AS_ROOT),--config 'target."cfg(unix)".runner = $(AS_ROOT)')

.PHONY: demo test test-guest soak fuzz lint build-fuzz check-arm64 bench build package test-install demo-packages test-packages arm64-packages

demo: build
	$(SUDO) $(TARGET)/release/byway demo

bench: build
	$(SUDO) env SPDK_DIR='$(SPDK_DIR)' $(TARGET)/release/byway bench

build: demo-packages
	$(CARGO) build --release -p byway-cli -p byway-c-api $(FEATURES)

# The first command builds the C library, which `cargo test` would not. Naming the macro crate there
# would give it other options, and so have the command built twice.
test: test-packages $(TARGET)/tmp/bin/fsx
	$(CARGO) build --workspace --exclude byway-preload-embed --lib --test system $(FEATURES)
	$(CARGO) test --workspace --no-fail-fast $(FEATURES) $(RUNNER)
	$(MAKE) test-guest

# The tests that need VFIO, ublk, NVMe drives or the guard. `make test-guest ONLY=guard` runs some.
test-guest: test-packages
	$(CARGO) test --workspace --test system $(FEATURES) \
	  --config 'target."cfg(unix)".runner = ["$(CURDIR)/tests/guest/suite"]' -- $(ONLY)

# The randomised tests on fresh seeds: `make soak FOR=2h`. docs/testing.md has ONLY, SEED and JOBS.
soak: test-packages
	$(AS_CALLER) scripts/build-soak $(TARGET)/soak $(FEATURES)
	$(RUN_TESTS_AS_ROOT) env BYWAY_TEST_BIN=$(TARGET)/soak/byway $(TARGET)/soak/system --soak \
	  --for '$(or $(FOR),10m)' --only '$(ONLY)' $(SEED:%=--seed %) $(JOBS:%=--jobs %)

# Each fuzz target, or those in ONLY, for the time given: `make fuzz FOR=10m`.
fuzz: test-packages
	$(AS_CALLER) scripts/fuzz $(TARGET)/fuzz '$(or $(FOR),1m)' $(ONLY)

lint: test-packages
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets $(FEATURES) -- -D warnings
	$(CARGO) --config 'build.rustdocflags = ["-D", "warnings"]' doc --workspace --no-deps $(FEATURES)

# On stable Rust, and in the target folder of whatever else is built. Nothing is fuzzed.
build-fuzz: test-packages
	$(AS_CALLER) cp Cargo.lock fuzz/Cargo.lock
	$(CARGO) build --manifest-path fuzz/Cargo.toml --target-dir $(TARGET)

check-arm64: test-packages arm64-packages
	$(AS_CALLER) scripts/check-arm64

package: test-packages
	$(CARGO) build --release -p byway-cli -p byway-c-api $(FEATURES)
	rm -f $(TARGET)/byway_*.deb
	scripts/package $(TARGET)/release $(TARGET)

test-install: package
	SUDO='$(SUDO)' tests/install/from-package $(TARGET)/byway_*.deb
	$(AS_CALLER) env SUDO='$(or $(SUDO),$(RUN_TESTS_AS_ROOT))' tests/install/from-git

# The file system exerciser that the tests of `byway run` use.
$(TARGET)/tmp/bin/fsx: | test-packages
	$(CARGO) install fsx --version 0.3.2 --debug --force --root $(TARGET)/tmp

demo-packages:
	@SUDO='$(SUDO)' scripts/install-packages $(DEMO_PACKAGES)

test-packages:
	@SUDO='$(SUDO)' scripts/install-packages $(TEST_PACKAGES)

# Some dependencies compile C even for a check.
arm64-packages:
	@SUDO='$(SUDO)' scripts/install-packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
