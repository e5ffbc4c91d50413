# The objects are committed, so that using them needs no clang. After a change, run make here.
CLANG ?= clang
CPU ?= v3
OUT ?= .

all: $(patsubst %.c,$(OUT)/%.o,$(wildcard *.c))

$(OUT)/%.o: %.c $(wildcard *.h) ../include/byway.h
	$(CLANG) -target bpf -mcpu=$(CPU) -O2 -g -ffreestanding -fdebug-compilation-dir=. -fno-strict-aliasing \
		-Wall -Werror -I../include -c $< -o $@
