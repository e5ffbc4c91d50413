/* Returns the records in a range of keys. */
#include "kv_scan.h"

BYWAY_CHAIN(kv_range, chain)
{
	return scan_hop(chain, 1);
}
