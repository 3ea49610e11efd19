// Null pointers, wrong numbers and overlapping arrays, for a model's state, threads and checkpoints.

#include "check.h"

#define NULLS(name, call) FAILS(NULL, name " is null", call)
#define F32 PACELINE_F32
#define SGD PACELINE_SGD
#define STEP(state, tensors, weights, gradients, lens) \
  paceline_model_state_step(state, tensors, weights, precisions, F32, gradients, lens, 2, 0, NULL)

static PacelineModelState *model;
static float memory[8], gradient[2] = {1, 1};
static size_t both[] = {0, 1}, lens[] = {2, 2}, size;
static void *weights[] = {memory, memory + 2};
static const void *gradients[] = {gradient, gradient};
static const float *moments[] = {gradient};
static PacelinePrecision precisions[] = {F32, F32};
static uint64_t steps;
static double value;

static void null_in_models(void) {
  NULLS("state", paceline_model_state_new(NULL));
  NULLS("state", paceline_model_state_add_group(NULL, SGD, 1, NONE, NULL));
  NULLS("fields", paceline_model_state_add_group(model, SGD, 1, NULL, 1, NULL));
  NULLS("state", paceline_model_state_set_group(NULL, 0, SGD, 1, NONE));
  NULLS("fields", paceline_model_state_set_group(model, 0, SGD, 1, NULL, 1));
  NULLS("state", paceline_model_state_set_learning_rate(NULL, 0, 1));
  NULLS("state", paceline_model_state_add_tensor(NULL, "c", F32, 1, 0, NULL));
  NULLS("name", paceline_model_state_add_tensor(model, NULL, F32, 1, 0, NULL));
  NULLS("state", paceline_model_state_index(NULL, "a", &size));
  NULLS("name", paceline_model_state_index(model, NULL, &size));
  NULLS("tensor", paceline_model_state_index(model, "a", NULL));
  NULLS("state", paceline_model_state_set_clip(NULL, PACELINE_CLIP_NONE, 0));
  NULLS("state", paceline_model_state_set_gradient_scale(NULL, 1));
  NULLS("state", paceline_model_state_steps(NULL, 0, &steps));
  NULLS("steps", paceline_model_state_steps(model, 0, NULL));
  NULLS("state", paceline_model_state_set_steps(NULL, 0, 1));
  NULLS("state", paceline_model_state_moment(NULL, 0, 0, memory, 2));
  NULLS("values", paceline_model_state_moment(model, 0, 0, NULL, 2));
  NULLS("state", paceline_model_state_set_moments(NULL, 0, moments, 1, 2));
  NULLS("moments", paceline_model_state_set_moments(model, 0, NULL, 1, 2));
  NULLS("a moment", paceline_model_state_set_moments(model, 0, (const float *[]){NULL}, 1, 2));
  NULLS("state", paceline_model_state_averaged_weights(NULL, 0, memory, 2));
  NULLS("state", STEP(NULL, both, weights, gradients, lens));
  NULLS("tensors", STEP(model, NULL, weights, gradients, lens));
  NULLS("weights", STEP(model, both, NULL, gradients, lens));
  NULLS("gradients", STEP(model, both, weights, NULL, lens));
  NULLS("lens", STEP(model, both, weights, gradients, NULL));
  NULLS("a tensor's weights", STEP(model, both, ((void *[]){memory, NULL}), gradients, lens));
  NULLS("a gradient", STEP(model, both, weights, ((const void *[]){gradient, NULL}), lens));
  NULLS("state", paceline_model_state_measure(NULL, both, F32, gradients, lens, 2, &value));
  NULLS("squares", paceline_model_state_measure(model, both, F32, gradients, lens, 2, NULL));
  NULLS("weight_precisions",
        paceline_model_state_apply(model, both, weights, NULL, F32, gradients, lens, 2, 4, 0, 0));
  paceline_model_state_free(NULL);
}

static void null_in_threads_and_checkpoints(void) {
  PacelineStoreBuilder *builder = zeros(), *other;
  PacelineThreads *threads;
  PacelineCheckpoint *checkpoint;
  PacelineSnapshot *snapshot;
  PacelineState *state;
  PacelineModelState *other_model;
  const char *texts[] = {"text"}, *no_text[] = {NULL};
  char buffer[8];
  NULLS("threads", paceline_threads_new(1, NULL));
  FAILS(ARGUMENT, "threads", paceline_threads_new(0, &threads));
  OK(paceline_threads_new(1, &threads));
  NULLS("builder", paceline_store_builder_threads(NULL, threads));
  NULLS("threads", paceline_store_builder_threads(builder, NULL));
  NULLS("state", paceline_state_set_threads(NULL, threads));
  NULLS("state", paceline_model_state_set_threads(NULL, threads));
  NULLS("threads", paceline_model_state_set_threads(model, NULL));
  NULLS("snapshot", paceline_snapshot_averaged(NULL, &snapshot));

  NULLS("path", paceline_checkpoint_save(NULL, NULL, NULL, model, NULL, NULL, 0));
  NULLS("keys", paceline_checkpoint_save("run", NULL, NULL, model, NULL, texts, 1));
  NULLS("a value", paceline_checkpoint_save("run", NULL, NULL, model, texts, no_text, 1));
  OK(paceline_checkpoint_save("run", NULL, NULL, NULL, texts, texts, 1));
  NULLS("path", paceline_checkpoint_load(NULL, &checkpoint));
  NULLS("checkpoint", paceline_checkpoint_load("run", NULL));
  OK(paceline_checkpoint_load("run", &checkpoint));
  NULLS("checkpoint", paceline_checkpoint_metadata(NULL, "text", buffer, 8, NULL));
  NULLS("key", paceline_checkpoint_metadata(checkpoint, NULL, buffer, 8, NULL));
  NULLS("buffer", paceline_checkpoint_metadata(checkpoint, "text", NULL, 8, NULL));
  NULLS("checkpoint", paceline_checkpoint_take_store(NULL, &other));
  NULLS("checkpoint", paceline_checkpoint_take_state(NULL, &state));
  NULLS("checkpoint", paceline_checkpoint_take_model_state(NULL, &other_model));
  FAILS(CHECKPOINT, "model state", paceline_checkpoint_take_model_state(checkpoint, &other_model));
  paceline_checkpoint_free(checkpoint);
  paceline_threads_free(threads);
  paceline_store_builder_free(builder);
}

static void wrong_arrays_and_numbers(void) {
  precisions[1] = PACELINE_BF16;
  FAILS(ARGUMENT, "expected PACELINE_F32", STEP(model, both, weights, gradients, lens));
  precisions[1] = F32;
  FAILS(ARGUMENT, "overlapping", STEP(model, both, ((void *[]){memory + 1, memory}), gradients, lens));
  FAILS(ARGUMENT, "overlapping",
        STEP(model, both, weights, ((const void *[]){memory + 3, gradient}), lens));
  FAILS(ARGUMENT, "multiple of 4",
        STEP(model, both, ((void *[]){memory, (char *)memory + 17}), gradients, lens));
  FAILS(ARGUMENT, "\"a\"", STEP(model, ((size_t[]){0, 0}), weights, gradients, lens));
  FAILS(ARGUMENT, "tensor is 2", STEP(model, ((size_t[]){0, 2}), weights, gradients, lens));
  FAILS(LENGTH, "expected 2", STEP(model, both, weights, gradients, ((size_t[]){2, SIZE_MAX})));
  FAILS(LENGTH, "expected 2", paceline_model_state_moment(model, 0, 0, memory, 3));
  FAILS(LENGTH, "expected 2", paceline_model_state_set_moments(model, 0, moments, 1, 3));
  FAILS(ARGUMENT, "moment is 1", paceline_model_state_moment(model, 0, 1, memory, 2));
  FAILS(NOT_FOUND, "averaged", paceline_model_state_averaged_weights(model, 0, memory, 2));
  FAILS(NOT_FOUND, "\"c\"", paceline_model_state_index(model, "c", &size));
  FAILS(ARGUMENT, "group", paceline_model_state_set_learning_rate(model, 1, 1));
  FAILS(ARGUMENT, "precision", paceline_model_state_add_tensor(model, "c", 0, 1, 0, NULL));
  FAILS(ARGUMENT, "32, 16 or 8",
        paceline_model_state_add_group(model, SGD, 1, FIELDS({PACELINE_MOMENT_BITS, 4}), NULL));
  FAILS(ARGUMENT, "Lion",
        paceline_model_state_add_group(model, PACELINE_LION, 1, FIELDS({PACELINE_EPS, 1}), NULL));
}

int main(void) {
  OK(paceline_model_state_new(&model));
  OK(paceline_model_state_add_group(model, SGD, 1, FIELDS({PACELINE_MOMENTUM, 0.5}), NULL));
  OK(paceline_model_state_add_tensor(model, "a", F32, 2, 0, NULL));
  OK(paceline_model_state_add_tensor(model, "b", F32, 2, 0, NULL));
  null_in_models();
  null_in_threads_and_checkpoints();
  wrong_arrays_and_numbers();

  // None of that has changed anything, and gradients may share their memory.
  CHECK(paceline_model_state_steps(model, 0, &steps) == PACELINE_OK && steps == 0);
  OK(STEP(model, both, weights, gradients, lens));
  CHECK(memory[0] == -1 && memory[3] == -1 && memory[4] == 0);
  paceline_model_state_free(model);
  return 0;
}
