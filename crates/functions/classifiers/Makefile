# The objects are committed, so that using them needs no clang. After a change, run make here.
CLANG ?= clang

all: $(patsubst %.c,%.o,$(wildcard *.c))

%.o: %.c ../include/byway_classifier.h
	$(CLANG) -target bpf -mcpu=v3 -O2 -g -fdebug-compilation-dir=. -Wall -Werror -I../include -c $< -o $@
