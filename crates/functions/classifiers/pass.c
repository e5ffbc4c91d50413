/* Sends every request to the same place in the disk's file. For raw disks. */
#include "byway_classifier.h"

BYWAY_CLASSIFIER(pass, request)
{
	return BYWAY_FAST;
}
