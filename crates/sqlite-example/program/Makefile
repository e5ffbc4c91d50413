# The object is committed, so that using it needs no clang. After a change, run make here.
OUT ?= .

$(OUT)/sqlite_row.o: sqlite_row.c ../../bpf-chains/include/byway.h
	clang -target bpf -mcpu=v3 -O2 -g -ffreestanding -fdebug-compilation-dir=. \
		-fno-strict-aliasing -Wall -Werror -I../../bpf-chains/include -c $< -o $@
