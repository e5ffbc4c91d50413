/* Adds up the first eight bytes of each value in a range of keys. */
#include "kv_scan.h"

BYWAY_CHAIN(kv_sum, chain)
{
	return scan_hop(chain, 0);
}
