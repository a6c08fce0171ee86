# Each target sets up what it needs, in a folder of its own whose name starts with .venv.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
OPENVINO := .venv-openvino/bin
LIBRARIES := .venv-libraries/bin
VULKAN := $(CURDIR)/.venv-vulkan

# The oldest that pyproject.toml allows.
OLDEST_RUNTIME := onnxruntime==1.23.2
LINUX_X86 := $(filter Linux_x86_64,$(shell uname -s)_$(shell uname -m))
# SAMPLE=3 has test-oldest, test-migraphx and test-libraries run every third case of a test that has many.
SAMPLE ?= 1
TORCH ?= torch==2.13.0
GENERATED := $(addprefix tests/rules/,test_generated_nodes.py test_random_graphs.py test_generated_models.py)
# These load real models, start many processes, send thousands of requests or compile much for QNN.
SLOW := $(addprefix tests/,session/test_real_models.py session/test_on_qnn.py session/test_on_sizes.py session/test_properties.py runtime/test_end_to_end.py runtime/test_sharing.py)

# With its telemetry on, onnxruntime 1.32 can keep a forked child from exiting.
export ORT_DISABLE_TELEMETRY = 1
# Many tests start a process, which would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs test-slow test-generated test-install test-oldest test-vendors test-webgpu test-migraphx test-node test-libraries

demo: .venv/.base
	$(BIN)/dynshape demo

# The tests on WebGPU need the device that test-webgpu sets up.
test: .venv/.test
	$(BIN)/pytest -q -n 2 -k "not webgpu" --ignore tests/libraries --ignore tests/migraphx $(addprefix --ignore ,$(GENERATED) $(SLOW))

test-slow: .venv/.test
	$(BIN)/pytest -q -n 2 -k "not webgpu" $(SLOW)

test-generated: .venv/.test
	$(BIN)/pytest -q -n 2 $(GENERATED)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.base
	$(BIN)/python -m tests.operator_table > docs/operators.md

# The demo, installed outside the checkout: from the wheel, and then from the git repository.
test-install: .venv/.lint
	set -e; here=$$PWD; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$away" > /dev/null; \
	cd "$$away"; $(PYTHON) -m venv env; \
	env/bin/pip install -q ./*.whl; env/bin/dynshape demo; \
	env/bin/pip uninstall -q -y dynshape; \
	env/bin/pip install -q "git+file://$$here"; env/bin/dynshape demo > /dev/null

test-oldest: .venv-oldest/.ready
	$(OLDEST)/pytest -q -n 2 --sample $(SAMPLE) tests/runtime tests/session tests/test_model.py tests/rules/test_fusions.py -k "not piper and not every_length"

# Vendors' wheels, as published. OpenVINO runs on any x86 processor, and TensorRT judges options.
ifdef LINUX_X86
test-vendors: .venv-openvino/.ready
	REQUIRE_PROVIDER=OpenVINOExecutionProvider $(OPENVINO)/pytest -q -n 2 tests/runtime tests/session tests/quantized $(GENERATED) -k openvino
	REQUIRE_PROVIDER=TensorrtExecutionProvider PYTHONPATH=.venv-openvino/gpu $(OPENVINO)/pytest -q tests/runtime/test_vendors.py -k parser
else
test-vendors:
	@echo "Skipped: the vendors' wheels are for Linux on x86-64."
endif

# Device memory and graph capture, on a Vulkan device in software. micromamba installs that.
test-webgpu: .venv/.test
	@if $(MAKE) -s .venv-vulkan/.ready; then \
		set -ex; \
		export LD_LIBRARY_PATH=$(VULKAN)/lib VK_ICD_FILENAMES=$$(echo $(VULKAN)/share/vulkan/icd.d/lvp_icd.*.json); \
		export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 REQUIRE_PROVIDER=WebGpuExecutionProvider; \
		$(BIN)/pytest -q tests/runtime tests/session/test_binding.py tests/session/test_on_sizes.py -k webgpu; \
	else echo "Skipped: WebGPU and a Vulkan device cannot be installed here."; fi

# MIGraphX's own parser and reference target, from Debian's package.
# Where the package cannot be had, the tests skip.
test-migraphx: .venv/.test
	-test -e .venv-migraphx/run || tests/migraphx/get.sh .venv-migraphx
	SAMPLE=$(SAMPLE) $(BIN)/pytest -q -n 2 tests/migraphx

# The manual's Node program, on a bundle.
test-node: .venv/.test
	@if $(MAKE) -s .venv-node/.ready; then \
		NODE_MODULES=.venv-node/node_modules $(BIN)/pytest -q tests/bundles -k node_program; \
	else echo "Skipped: Node, npm or onnxruntime-node cannot be had here."; fi

# Optimum needs transformers 4 and the exports need transformers 5, which lies in its own folder.
test-libraries: .venv-libraries/.ready
	REQUIRE_LIBRARIES=1 $(LIBRARIES)/pytest -q --sample $(SAMPLE) tests/libraries --ignore tests/libraries/test_architectures.py
	REQUIRE_LIBRARIES=1 PYTHONPATH=.venv-libraries/newest $(LIBRARIES)/pytest -q -n 2 --sample $(SAMPLE) tests/libraries/test_architectures.py

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/pip install -q -e ".[test]"
	$(BIN)/pip install -q -e ".[qnn]" || echo "No QNN for this machine: its tests will skip."
	$(BIN)/pip install -q -e ".[openvino]" || echo "No OpenVINO for this machine: its tests will skip."
	touch $@

.venv/.lint: .venv/.base
	$(BIN)/pip install -q -e ".[lint,plot]"
	touch $@

# The second install is the README's line for vendor wheels.
define on_runtime
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q --no-compile $(1) pytest pytest-xdist hypothesis huggingface_hub
	$(@D)/bin/pip install -q --no-deps -e . && $(@D)/bin/pip install -q ml_dtypes numpy onnx tqdm
endef

.venv-oldest/.ready: pyproject.toml
	$(call on_runtime,$(OLDEST_RUNTIME))
	touch $@

.venv-openvino/.ready: pyproject.toml
	$(call on_runtime,onnxruntime-openvino==1.24.1)
	$(OPENVINO)/pip install -q --no-compile --no-deps --target $(@D)/gpu onnxruntime-gpu
	touch $@

.venv-vulkan/.ready: pyproject.toml
	micromamba create -q -y -p $(VULKAN) --override-channels -c conda-forge mesa-lavapipe libvulkan-loader
	$(BIN)/pip install -q -e ".[webgpu]"
	touch $@

# Its install script only fetches CUDA's libraries.
.venv-node/.ready:
	npm install --prefix $(@D) --silent --ignore-scripts --no-audit --no-fund onnxruntime-node@1
	cd $(@D) && node -e 'require("onnxruntime-node")'
	touch $@

.venv-libraries/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-libraries
	$(LIBRARIES)/pip install -q --no-compile $(TORCH) -e ".[libraries]"
	$(LIBRARIES)/pip install -q --no-compile --target .venv-libraries/newest "transformers>=5,<6"
	touch $@
