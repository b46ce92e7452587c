// symbols.h: names the program's static data.
#ifndef RDNA_SYMBOLS_H
#define RDNA_SYMBOLS_H

// Returns the name of the object that starts at `address`, or NULL if it has none, as in a stripped
// program.
const char *symbols_find(const void *address);

#endif
