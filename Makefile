# make            build/infer and the small examples
# make run        answer a prompt with a small real model; MODEL=file.gguf runs your own
# make static     build/infer-static; CC=aarch64-linux-gnu-gcc cross-compiles it
# make windows    the programs, as build/windows/*.exe, with zig; WINDOWS_TESTS='reuse' adds suites
# make mpi        build/mpi, which runs either split under Open MPI's mpirun
# make install    the CLI, its man page, the headers, the libraries and infer.pc, under DESTDIR and PREFIX
# make library    only those libraries, in build/lib
# make uninstall  remove them
# make dist       build/infer-VERSION.tar.gz, from the last commit
# make test       the offline tests, JOBS suites at a time; ONLY='reuse cli' picks suites by name
# make sanitize   the same, under ASan and UBSan, and with the assertions of INFER_DEBUG
# make check-external the checks that need more than a compiler: see tests/external/README.md
# make check-full both kinds, with all of each test matrix
# make fuzz       each tests/fuzz/fuzz_NAME.c under libFuzzer for FUZZ_SECONDS; FUZZ_TARGETS=NAME picks
# make lint       clang-format, clang-tidy, ruff and mypy
# make infer.c    regenerate the single-file library from src/
# make infer_chat.c   regenerate examples/chat/infer_chat.c from the files around it
# make spirv      regenerate the shaders' SPIR-V from vk_kernels/; GLSLC names the compiler
# make shader-table   what Mesa's drivers make of each shader; SHADERS='matvec Q4_K' gives details
# make check-rdna the shaders on an emulated AMD GPU, which `make rdna` builds: see tests/rdna/README.md
# Vulkan is built in if its headers are installed, unless VULKAN=0.
BUILD ?= build
CFLAGS ?= -O2 -g
PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/.*define INFER_VERSION "\(.*\)"/\1/p' infer.h)
VULKAN ?= $(shell $(CC) $(CFLAGS) -fsyntax-only -include vulkan/vulkan_core.h -x c /dev/null 2>/dev/null && echo 1)
override VULKAN := $(filter 1,$(VULKAN))
FEATURES = $(if $(VULKAN),-DINFER_VULKAN)
WARNINGS = -Wall -Wextra -Wshadow $(WERROR)
COMPILE = $(CC) -std=c11 $(WARNINGS) $(FEATURES) $(CFLAGS) -MMD -MP
LIBS = $(if $(WINDOWS),-lws2_32,-pthread -lm $(if $(VULKAN),-ldl))
LINK = $(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LIBS)

# os comes last, so that in infer.c the macros of Windows' headers reach no other folder.
LAYERS = base model tokenizer plan cpu vulkan node placement cluster state decode engine os
LIBRARY = $(foreach layer,$(LAYERS),$(sort $(wildcard src/$(layer)/*.c)))
# The router runs only on Linux. Elsewhere, no_router.c refuses it.
LEFT_OUT := $(if $(findstring linux,$(shell $(CC) -dumpmachine)),, \
    examples/router/% $(patsubst %,examples/cli/%.c,route routed catalog))
CLI = $(filter-out %/infer_chat.c $(LEFT_OUT),$(wildcard examples/*/*.c examples/*/*/*.c))
# Jinja's types have short names, such as `value` and `list`, so what uses them comes last.
TEMPLATES = examples/chat/prompt/template.c $(sort $(wildcard examples/chat/jinja/*.c))
CHAT = $(patsubst %,examples/common/%.c,util scan text json schema) $(filter-out $(TEMPLATES) %/infer_chat.c, \
    $(foreach part,chat/reply chat/grammar chat/prompt chat,$(sort $(wildcard examples/$(part)/*.c)))) $(TEMPLATES)
SUPPORT = $(wildcard tests/support/*.c)
ifdef WINDOWS
SUPPORT := $(filter-out $(addprefix tests/support/,disk_faults.c http_source.c hub_cases.c mock_hub.c served.c),$(SUPPORT)) \
    $(wildcard tests/support/windows/*.c)
$(BUILD)/tests/%.o: COMPILE += -Itests/support/windows -include tests/support/windows/posix.h
endif
FUZZERS = $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))

# ONLY and SKIP name suites: reuse is tests/lib/test_reuse.c, and check_arm is in tests/external.
SUITES = $(wildcard tests/*/test_*.sh tests/*/test_*.c)
EXTERNAL_SUITES = $(wildcard tests/external/check_*.sh)
files_of = $(foreach name,$1,$(or \
    $(wildcard tests/*/test_$(name).c tests/*/test_$(name).sh), \
    $(wildcard tests/external/$(name).sh), \
    $(error there is no suite named $(name))))
CHOSEN = $(filter-out $(call files_of,$(SKIP)),$(or $(call files_of,$(ONLY)),$(SUITES)))

# Programs are linked into $(BUILD)/tests, whichever folder of tests/ their source is in.
program_of = $(patsubst %.c,$(BUILD)/tests/%,$(notdir $1))
TEST_PROGRAMS = $(wildcard tests/*/test_*.c tests/fuzz/*.c tests/bench/*.c)

SMALL_EXAMPLES = $(BUILD)/hello $(BUILD)/two_nodes $(BUILD)/appliance

all: $(BUILD)/infer $(BUILD)/chat $(SMALL_EXAMPLES)

# Examples see infer.h and each other, never src/.
$(BUILD)/src/%.o: INCLUDES = -I. -Isrc
$(BUILD)/examples/%.o: INCLUDES = -I. -Iexamples -D_GNU_SOURCE
$(BUILD)/tests/%.o: INCLUDES = -I. -Isrc -Iexamples -Itests/support -D_GNU_SOURCE
$(BUILD)/examples/chat.o: INCLUDES = -I. -Iexamples/chat
$(BUILD)/examples/appliance.o: models/bundled.gguf

# Instrumenting the SIMD kernels for libFuzzer takes clang minutes, so the fuzzers run the scalar ones.
$(BUILD)/src/cpu/avx%.o: EXEMPT = $(if $(findstring fuzzer,$(CFLAGS)),-fno-sanitize=all)

# Objects are made again when Vulkan is turned on or off.
$(BUILD)/features$(VULKAN):
	@mkdir -p $(@D) && rm -f $(BUILD)/features* && touch $@

$(BUILD)/%.o: %.c $(BUILD)/features$(VULKAN)
	@mkdir -p $(@D)
	$(COMPILE) $(INCLUDES) $(EXEMPT) -c $< -o $@

$(BUILD)/libinfer.a: $(LIBRARY:%.c=$(BUILD)/%.o)
$(BUILD)/libcli.a: $(filter-out %/main.o,$(CLI:%.c=$(BUILD)/%.o))
$(BUILD)/libsupport.a: $(SUPPORT:%.c=$(BUILD)/%.o)
$(BUILD)/%.a:
	@mkdir -p $(@D) && rm -f $@
	$(AR) qcs $@ $^

$(BUILD)/infer: $(BUILD)/examples/cli/main.o $(BUILD)/libcli.a $(BUILD)/libinfer.a
	$(LINK) $(if $(WINDOWS),examples/platform/infer.rc)
$(BUILD)/chat: $(BUILD)/examples/chat.o $(BUILD)/libcli.a $(BUILD)/libinfer.a
	$(LINK)
$(SMALL_EXAMPLES): $(BUILD)/%: $(BUILD)/examples/%.o $(BUILD)/libinfer.a
	$(LINK)
$(foreach source,$(TEST_PROGRAMS),$(eval $(call program_of,$(source)): $(BUILD)/$(source:.c=.o)))
$(call program_of,$(TEST_PROGRAMS)): $(BUILD)/libsupport.a $(BUILD)/libcli.a $(BUILD)/libinfer.a
	$(LINK)

# These tests put code of their own between the product and a function that it calls. The Vulkan
# shim is named as an object, because nothing that is linked before libsupport.a refers to it.
SHIMMED_TESTS = bench_stored_experts test_vulkan test_vulkan_experts test_vulkan_faults test_vulkan_trial test_drafters test_reuse test_speculation test_stored_state
$(SHIMMED_TESTS:%=$(BUILD)/tests/%): private LINK += $(if $(VULKAN),-Xlinker --wrap=driver_open -Xlinker --wrap=dlopen)
$(SHIMMED_TESTS:%=$(BUILD)/tests/%): $(BUILD)/tests/support/vulkan_shim.o
$(BUILD)/tests/test_hub $(BUILD)/tests/test_download $(BUILD)/tests/test_caches: private LINK += -Xlinker --wrap=nanosleep
$(BUILD)/tests/bench_stored_experts: private LINK += $(if $(VULKAN),-Xlinker --wrap=gpu_finish_pass)
$(BUILD)/tests/test_chat: private LINK += $(patsubst %,-Xlinker --wrap=%,malloc calloc realloc)
$(BUILD)/tests/test_faults: private LINK += $(if $(WINDOWS),,-Xlinker --wrap=all_reduce_pack)
$(BUILD)/tests/bench_shares: private LINK += $(patsubst %,-Xlinker --wrap=%,kernels_find \
    pool_new_with_layout pool_run_steps pool_next pool_next_in_node)

MPI_SOURCES = examples/mpi.c tests/external/mpi_logits.c
MPI_INCLUDES = $(patsubst -I%,-isystem %,$(shell mpicc --showme:compile 2>/dev/null))
mpi: $(BUILD)/mpi
$(MPI_SOURCES:%.c=$(BUILD)/%.o): COMPILE += $(or $(MPI_INCLUDES),$(error Open MPI's mpicc is missing))
$(BUILD)/mpi: $(BUILD)/examples/mpi.o $(BUILD)/libinfer.a
	$(LINK) $(shell mpicc --showme:link)
$(BUILD)/tests/mpi_logits: $(BUILD)/tests/external/mpi_logits.o $(BUILD)/libsupport.a $(BUILD)/libinfer.a
	$(LINK) $(shell mpicc --showme:link)

# Each compiler and target has its own objects. STATIC_TESTS names tests to build beside them.
# Nothing unwinds the stack, so the tables for that are left out. Only the files whose loops run
# over weights or logits are compiled for speed. gcc optimises the rest as one unit.
HOT = $(filter-out %/device.c %/memory.c %/state_io.c,$(wildcard src/cpu/*.c)) \
    src/base/hash.c src/decode/sampler.c src/cluster/all_reduce.c \
    $(patsubst %,examples/chat/grammar/%.c,automaton grammar) \
    $(patsubst %,examples/convert/%.c,encoding quantize scale_search)
ifdef FOR_SIZE
$(patsubst %.c,$(BUILD)/%.o,$(filter-out $(HOT),$(LIBRARY) $(CLI))): COMPILE += $(SIZE_FLAGS)
LINK += $(SIZE_FLAGS)
SIZE_FLAGS := -Os $(shell $(CC) -Oz -fsyntax-only -x c /dev/null 2>/dev/null && echo -Oz) \
    $(if $(findstring clang,$(shell $(CC) --version)),,-flto -flto-partition=one)
endif
SMALL = -fno-pie -ffunction-sections -fdata-sections -fno-asynchronous-unwind-tables -fno-unwind-tables
STATIC = $(BUILD)/static-$(notdir $(firstword $(CC)))-$(shell $(CC) -dumpmachine)
static:
	@$(MAKE) $(STATIC)/infer $(STATIC_TESTS:%=$(STATIC)/tests/%) BUILD=$(STATIC) VULKAN=0 FOR_SIZE=1 \
	    CFLAGS='$(filter-out -g,$(CFLAGS)) $(SMALL)' \
	    LDFLAGS='$(LDFLAGS) -static -s -Wl,--gc-sections,-O2'
	cp $(STATIC)/infer $(BUILD)/infer-static

# zig takes Vulkan's headers, and no others, from this machine. It optimises its own C library only
# if the link has -O2, and is told not to trap on undefined behaviour as it does by default.
ZIG ?= python3 -m ziglang
VULKAN_HEADERS ?= /usr/include
WINDOWS_PROGRAMS = infer hello two_nodes chat $(WINDOWS_TESTS:%=tests/test_%)
windows:
	@mkdir -p $(BUILD)/windows/include
	@ln -sf $(abspath $(VULKAN_HEADERS))/vulkan $(abspath $(VULKAN_HEADERS))/vk_video $(BUILD)/windows/include
	@$(MAKE) $(WINDOWS_PROGRAMS:%=$(BUILD)/windows/%.exe) BUILD=$(BUILD)/windows WINDOWS=1 VULKAN=$(VULKAN) \
	    CC='$(ZIG) cc -target x86_64-windows-gnu' AR='$(ZIG) ar' LDFLAGS='-O2 -s $(LDFLAGS)' \
	    CFLAGS='$(filter-out -g,$(CFLAGS)) -g0 -fno-sanitize=undefined -I$(BUILD)/windows/include'
$(BUILD)/%.exe: $(BUILD)/%
	cp $< $@

# The libraries to install are made from infer.c and infer_chat.c, which export only the APIs.
# Structs may grow in a minor release, so the soname has the minor version too.
SHARED_LIBRARY = libinfer.so.$(VERSION)
SONAME = $(basename $(SHARED_LIBRARY))
API_OBJECTS = $(BUILD)/infer.o $(BUILD)/examples/chat/infer_chat.o
link_shared_library = ln -sf $(SHARED_LIBRARY) '$1/$(SONAME)' && ln -sf $(SONAME) '$1/libinfer.so'
$(API_OBJECTS): INCLUDES = -I. -fPIC
$(BUILD)/lib/libinfer.a: $(API_OBJECTS)
$(BUILD)/lib/$(SHARED_LIBRARY): $(API_OBJECTS)
	@mkdir -p $(@D)
	$(LINK) -shared -Xlinker -soname=$(SONAME)
	$(call link_shared_library,$(@D))
library: $(BUILD)/lib/libinfer.a $(BUILD)/lib/$(SHARED_LIBRARY)

ROOT = $(DESTDIR)$(PREFIX)
INSTALLED = bin/infer share/man/man1/infer.1 include/infer.h include/infer_chat.h \
    $(addprefix lib/,libinfer.a libinfer.so $(SONAME) $(SHARED_LIBRARY) pkgconfig/infer.pc)
# Outside /usr, a program is told where the shared library is.
RUN_PATH = $(if $(filter-out /usr /usr/,$(PREFIX)), "-Wl$(COMMA)-rpath$(COMMA)$${prefix}/lib")
COMMA = ,
install: $(BUILD)/infer library
	@case '$(PREFIX)' in /*) ;; *) echo 'PREFIX must begin with /, and is $(PREFIX)' >&2; exit 1 ;; esac
	umask 022 && mkdir -p $(foreach file,$(INSTALLED),'$(ROOT)/$(dir $(file))')
	install -m 755 $(BUILD)/infer '$(ROOT)/bin'
	install -m 644 docs/infer.1 '$(ROOT)/share/man/man1'
	install -m 644 infer.h examples/chat/infer_chat.h '$(ROOT)/include'
	install -m 644 $(BUILD)/lib/libinfer.a $(BUILD)/lib/$(SHARED_LIBRARY) '$(ROOT)/lib'
	$(call link_shared_library,$(ROOT)/lib)
	printf '%s\n' 'prefix=$(PREFIX)' '' 'Name: infer' 'Description: Runs GGUF language models' \
	    'Version: $(VERSION)' 'Cflags: "-I$${prefix}/include"' \
	    'Libs: "-L$${prefix}/lib"$(RUN_PATH) -linfer $(strip $(LIBS))' >'$(ROOT)/lib/pkgconfig/infer.pc'
	chmod 644 '$(ROOT)/lib/pkgconfig/infer.pc'
uninstall:
	rm -f $(foreach file,$(INSTALLED),'$(ROOT)/$(file)')

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=infer-$(VERSION)/ -o $(BUILD)/infer-$(VERSION).tar.gz HEAD

# It is made only when asked for by name, never on the way to something else.
ifneq ($(filter infer.c,$(MAKECMDGOALS)),)
.PHONY: infer.c
endif
infer.c:
	sh tools/amalgamate.sh infer.c $(LIBRARY) >$@.tmp && mv $@.tmp $@
print-infer.c:
	@sh tools/amalgamate.sh infer.c $(LIBRARY)
infer_chat.c:
	sh tools/amalgamate.sh $@ $(CHAT) >$@.tmp && mv $@.tmp examples/chat/$@
print-infer_chat.c:
	@sh tools/amalgamate.sh infer_chat.c $(CHAT)

spirv:
	sh tools/make_spirv.sh >$@.tmp && mv $@.tmp vk_kernels/infer_spirv.inc

$(BUILD)/tests/rdna/intel_shim.o: COMPILE += -fPIC
$(BUILD)/tests/intel_shim.so: $(BUILD)/tests/rdna/intel_shim.o
	$(LINK) -shared
$(BUILD)/tests/shader_table: | $(BUILD)/tests/intel_shim.so
shader-table: $(BUILD)/tests/shader_table
	@CHECK_FULL=1 sh tools/shader_table.sh $< '$(SHADERS)'

# The emulated GPU of tests/rdna. Its loops over lanes need these flags to be vectorised.
CAN_EMULATE = $(and $(VULKAN),$(filter x86_64-%,$(shell $(CC) -dumpmachine)))
RDNA_SOURCES = $(filter-out %/run_shader.c %/intel_shim.c,$(wildcard tests/rdna/*.c))
$(RDNA_SOURCES:%.c=$(BUILD)/%.o): COMPILE += -O3 -march=x86-64-v3 -fno-math-errno -fno-trapping-math \
    -ffp-contract=fast -fPIC -fvisibility=hidden
$(BUILD)/tests/librdna.so: $(RDNA_SOURCES:%.c=$(BUILD)/%.o)
	$(LINK) -shared -Xlinker -soname=libvulkan.so.1
$(BUILD)/tests/run_shader: $(BUILD)/tests/rdna/run_shader.o $(BUILD)/libinfer.a
	$(LINK)
rdna: $(BUILD)/tests/librdna.so
check-rdna:
	@CHECK_FULL=1 $(MAKE) test ONLY=check_rdna

run: $(BUILD)/infer
	@sh tools/run.sh $< "$(MODEL)"

CHOSEN_SCRIPTS = $(filter %.sh,$(CHOSEN))
CHOSEN_PROGRAMS = $(call program_of,$(filter %.c,$(CHOSEN)))
test: $(CHOSEN_PROGRAMS) $(if $(CHOSEN_SCRIPTS),all)
	@BUILD='$(BUILD)' CC='$(CC)' sh tests/run.sh $(CHOSEN_SCRIPTS) $(CHOSEN_PROGRAMS)

# What the external checks need built. $(call for_check,NAME,TARGETS) is empty unless NAME is chosen.
for_check = $(if $(filter %/check_$1.sh,$(CHOSEN)),$2)
GPU_PROGRAMS = shader_table test_vulkan_experts test_drafters test_reuse test_speculation test_stored_state test_vulkan_trial
PUBLISHED_PROGRAMS = test_prompts test_reply_parser test_grammar test_tokenizer
test: $(call for_check,vulkan,$(if $(VULKAN),$(GPU_PROGRAMS:%=$(BUILD)/tests/%)))
test: $(call for_check,rdna,$(if $(CAN_EMULATE),rdna $(BUILD)/tests/run_shader))
test: $(call for_check,published,$(PUBLISHED_PROGRAMS:%=$(BUILD)/tests/%))
test: $(call for_check,minimal,$(BUILD)/tests/external/minimal_probe.o)
test: $(call for_check,server,tsan) $(call for_check,threads,tsan)

check-full:
	@CHECK_FULL=1 $(MAKE) test SUITES='$(SUITES) $(EXTERNAL_SUITES)'
check-external:
	@$(MAKE) test SUITES='$(EXTERNAL_SUITES)'

# The vendoring test compiles with flags of its own, so here it would only repeat itself. test_vulkan
# and test_vulkan_trial spend their time in the driver; test_vulkan_faults covers our side of it.
sanitize:
	@$(MAKE) test BUILD=$(BUILD)/sanitize SKIP='vendoring vulkan vulkan_trial $(SKIP)' \
	    CFLAGS='-O1 -g1 -DINFER_DEBUG -fsanitize=address,undefined -fno-sanitize-recover=all'

# Two checks share this build, and may run at the same time.
tsan:
	@$(MAKE) $(BUILD)/tsan/infer $(TSAN_TESTS:%=$(BUILD)/tsan/tests/%) BUILD=$(BUILD)/tsan VULKAN=0 \
	    CFLAGS='-O1 -g1 -fsanitize=thread'

FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(FUZZERS)
fuzz: $(FUZZ_TARGETS:%=fuzz/%)
$(FUZZERS:%=fuzz/%): fuzz/%: fuzzers
	$(BUILD)/fuzz/tests/fuzz_$* -max_total_time=$(FUZZ_SECONDS) -timeout=20 \
	    -artifact_prefix=$(BUILD)/fuzz/$*- $(BUILD)/fuzz/corpus/$*
fuzzers:
	@$(MAKE) $(FUZZ_TARGETS:%=$(BUILD)/fuzz/tests/fuzz_%) BUILD=$(BUILD)/fuzz CC=clang \
	    LDFLAGS=-fsanitize=fuzzer \
	    CFLAGS='-O1 -g1 -DINFER_DEBUG -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all'

C_FILES = $(LIBRARY) $(CLI) $(wildcard examples/*.c tests/*/*.c)
TIDY_NODES ?= 225000 # how far the analyser follows the paths of a function; this is its default
TIDY = clang-tidy --quiet $(addprefix --extra-arg=,-fno-caret-diagnostics -Xclang -analyzer-config -Xclang max-nodes=$(TIDY_NODES))
TIDY_FLAGS = -std=c11 $(WARNINGS) -I. -Isrc -Iexamples -Iexamples/chat -Itests/support -D_GNU_SOURCE
lint: lint-c lint-python
# llama_logits.c needs llama.cpp's headers, so it is only checked for its format.
lint-c: $(filter-out %/llama_logits.c,$(C_FILES:%=tidy/%))
	clang-format --dry-run -Werror $(C_FILES) infer.h $(wildcard src/*/*.h src/*/*.inc examples/*/*.h examples/*/*/*.h tests/*/*.h tests/support/windows/*)
	$(if $(shell command -v aarch64-linux-gnu-gcc),$(TIDY) src/cpu/arm.c -- $(TIDY_FLAGS) --target=aarch64-linux-gnu,@echo "skipped the Arm kernels: there is no cross compiler")
lint-python:
	ruff check tools tests examples
	ruff format --check tools tests examples
	mypy --config-file tools/pyproject.toml tools
$(MPI_SOURCES:%=tidy/%): tidy/%:
	@$(if $(MPI_INCLUDES),$(TIDY) $* -- $(TIDY_FLAGS) $(MPI_INCLUDES),echo "skipped $*: there is no Open MPI")
tidy/%:
	@$(TIDY) $* -- $(TIDY_FLAGS) $(FEATURES)

clean:
	rm -rf $(BUILD)

.PHONY: all mpi static windows library install uninstall dist tsan run test check-full check-external sanitize fuzz fuzzers lint lint-c lint-python print-infer.c infer_chat.c print-infer_chat.c spirv shader-table rdna check-rdna clean
-include $(wildcard $(BUILD)/*.d $(BUILD)/*/*.d $(BUILD)/*/*/*.d $(BUILD)/*/*/*/*.d)
