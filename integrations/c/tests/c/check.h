// What the C tests share. A failed check ends the program.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "paceline.h"

static inline void check(int holds, const char *what, const char *file, int line) {
  if (!holds) {
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, what, paceline_last_error());
    exit(1);
  }
}

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == PACELINE_OK)
#define NEAR(value, expected) CHECK(fabs((value) - (expected)) < 1e-6)

// The call gives PACELINE_ERROR_<code>, and a message with `text` in it.
#define FAILS(code, text, call) \
  CHECK((call) == PACELINE_ERROR_##code && strstr(paceline_last_error(), text))

// A list of fields, with its count.
#define FIELDS(...) \
  (PacelineField[]){__VA_ARGS__}, sizeof((PacelineField[]){__VA_ARGS__}) / sizeof(PacelineField)
#define NONE NULL, 0

// Tensors "w" and "b" of two zeros each, under plain SGD at a rate of 1.
static inline PacelineStoreBuilder *zeros(void) {
  PacelineStoreBuilder *builder;
  OK(paceline_store_builder_new(&builder));
  OK(paceline_store_builder_tensor(builder, "w", (size_t[]){1, 2}, 2, (float[]){0, 0}, 2));
  OK(paceline_store_builder_tensor(builder, "b", (size_t[]){2}, 1, (float[]){0, 0}, 2));
  OK(paceline_store_builder_optimizer(builder, PACELINE_SGD, 1, NONE));
  return builder;
}
