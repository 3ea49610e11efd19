// The C interface of paceline. MIT or Apache-2.0, at your choice.
//
// Written by cbindgen. To write it again: UPDATE_HEADER=1 cargo test -p paceline-c header
//
// Every function keeps these rules.
//
// - It returns PACELINE_OK, or changes nothing and returns the cause; paceline_last_error() then
//   has a message. Results come through its last parameters.
// - Each pointer must be null, or valid for its type and for the length given with it. Null is an
//   error, except for an empty array and where a comment allows it. Lengths count values, not
//   bytes. Names are UTF-8, and end in a zero. An array must be aligned for its type, except where
//   a comment allows any address.
// - A new handle is yours to free, once, in any order and on any thread. It is set to null if the
//   call fails, and freeing null does nothing.
// - Any threads may use a handle at once through const pointers. A call that takes it without const
//   must be its only user.
// - Text is written to `buffer`, and its size with the final zero to `size`. A `capacity` of 0 asks
//   for the size alone; otherwise `size` may be null. Too small a buffer is PACELINE_ERROR_LENGTH.
// - No pointer is kept after the call, except by a PacelinePush.

#ifndef PACELINE_H
#define PACELINE_H

#include <stddef.h>
#include <stdint.h>

// The revision of this header. It rises when something is added; nothing is changed or removed.
#define PACELINE_REVISION 2

// A flag of a step: make one pass, and check only the lengths. A NaN then ends up in the weights,
// and the norm is given as NaN.
#define PACELINE_STEP_UNGUARDED 1

// The contents of a file, for one thread at a time. Each section can be taken out once.
typedef struct PacelineCheckpoint PacelineCheckpoint;

// A set of nodes and their health. Any threads may use it at once.
typedef struct PacelineCluster PacelineCluster;

// One device of a fleet. Any threads may use it at once.
typedef struct PacelineDevice PacelineDevice;

// A set of devices, and the policy that places jobs on them. Any threads may use it at once.
typedef struct PacelineFleet PacelineFleet;

// One whole version from another process. Any threads may read it at once. Pointers into it are
// valid until it is refreshed, waits or is freed.
typedef struct PacelineFollower PacelineFollower;

// The moments, step counts and settings of a model whose weights you own, for one thread at a
// time. Groups and tensors are numbered from 0 in the order that they are added.
typedef struct PacelineModelState PacelineModelState;

// One node of a cluster. Any threads may use it at once.
typedef struct PacelineNode PacelineNode;

// The threads that publish a store and apply its followers' pushes. Any threads may use it at once.
typedef struct PacelinePublication PacelinePublication;

// Publishes versions of arrays that you own under a name, for one thread at a time.
typedef struct PacelinePublisher PacelinePublisher;

// One atomic change to a store, put together over several calls, for one thread at a time. It
// copies no values: they must stay valid and unchanged until the commit. If one of those calls
// fails, so does the commit, so that no part of a push is applied alone.
typedef struct PacelinePush PacelinePush;

// A job's slot, cores and memory on a device, for one thread at a time.
typedef struct PacelineReservation PacelineReservation;

// Every tensor of a store at one version. Any threads may read it at once. Pointers into it are
// valid until it is refreshed or freed.
typedef struct PacelineSnapshot PacelineSnapshot;

// The moments and step count of one tensor whose weights you own, for one thread at a time.
typedef struct PacelineState PacelineState;

// Named tensors with their optimizer. Any threads may use it at once.
typedef struct PacelineStore PacelineStore;

// The tensors and settings of a store, for one thread at a time. Names and the ranges of settings
// are checked by `paceline_store_builder_build`.
typedef struct PacelineStoreBuilder PacelineStoreBuilder;

// A thread that sweeps a cluster until this is freed.
typedef struct PacelineSweeper PacelineSweeper;

// Threads that share large steps and pushes with their caller. Results do not depend on their
// number. They stop once this and all that were given them are freed.
typedef struct PacelineThreads PacelineThreads;

// `PACELINE_OK`, or why a call was refused. Later releases may add codes.
typedef int32_t PacelineStatus;

// An update rule. Each has the settings and defaults of its namesake in PyTorch.
typedef int32_t PacelineRule;

// Names a setting or a measurement. No two have the same number.
typedef int32_t PacelineKey;

// One entry in a list of settings or measurements. What a list leaves out keeps its default, and
// a key that the function does not take is an error. Counts are whole numbers up to 2^53.
typedef struct PacelineField {
  // What the value is.
  PacelineKey key;
  // The value.
  double value;
} PacelineField;

// A limit on gradients.
typedef int32_t PacelineClip;

// The type of an array's values.
typedef int32_t PacelinePrecision;

// How a node is doing.
typedef int32_t PacelineNodeStatus;

// How a fleet chooses among the devices that have room for a job.
typedef int32_t PacelinePolicy;

// The call succeeded.
#define PACELINE_OK 0

// A pointer is null.
#define PACELINE_ERROR_NULL 1

// An array has the wrong length.
#define PACELINE_ERROR_LENGTH 2

// An argument is unknown, out of range, misaligned, given twice or not UTF-8.
#define PACELINE_ERROR_ARGUMENT 3

// Nothing has this name.
#define PACELINE_ERROR_NOT_FOUND 4

// Values hold a NaN or an infinity, or would put one in a weight or a moment.
#define PACELINE_ERROR_NON_FINITE 5

// The gradients were computed on a snapshot that is too old, or is of another store.
#define PACELINE_ERROR_STALE 6

// Only some of the push's keys are done, or the ledger has no room for them.
#define PACELINE_ERROR_KEYS 7

// A file is damaged, or is not what was asked for.
#define PACELINE_ERROR_CHECKPOINT 8

// The operating system refused a request.
#define PACELINE_ERROR_IO 9

// A tensor's buffer could not be allocated.
#define PACELINE_ERROR_OUT_OF_MEMORY 10

// The node or device has been removed, or replaced by another of its name.
#define PACELINE_ERROR_REMOVED 11

// No device has room for the job just now.
#define PACELINE_ERROR_NO_ROOM 12

// No device could run the job, even when idle.
#define PACELINE_ERROR_UNFIT 13

// The library has a bug, and panicked. The handles can still be freed.
#define PACELINE_ERROR_PANIC 14

// Any other cause.
#define PACELINE_ERROR_OTHER 15

// The time allowed has passed.
#define PACELINE_ERROR_TIMEOUT 16

// A live publisher has the name, or the publisher has all the followers that it allows.
#define PACELINE_ERROR_IN_USE 17

// The publisher has ended or died, and none has taken its place.
#define PACELINE_ERROR_GONE 18

// `float`.
#define PACELINE_F32 1

// bfloat16, in 16 bits each.
#define PACELINE_BF16 2

// IEEE 754 half precision, in 16 bits each.
#define PACELINE_F16 3

// Stochastic gradient descent.
#define PACELINE_SGD 11

// Adam.
#define PACELINE_ADAM 12

// Adam with decoupled weight decay.
#define PACELINE_ADAMW 13

// Adagrad.
#define PACELINE_ADAGRAD 14

// Adam with Nesterov's momentum.
#define PACELINE_NADAM 15

// Rectified Adam.
#define PACELINE_RADAM 16

// RMSprop.
#define PACELINE_RMSPROP 17

// Lion, which PyTorch lacks. Its betas default to 0.9 and 0.99.
#define PACELINE_LION 18

// None. The limit is ignored.
#define PACELINE_CLIP_NONE 20

// On the L2 norm of all gradients of a push together.
#define PACELINE_CLIP_GLOBAL_NORM 21

// On the L2 norm of each tensor's gradient.
#define PACELINE_CLIP_TENSOR_NORM 22

// On each value.
#define PACELINE_CLIP_VALUE 23

// A setting of every rule.
#define PACELINE_WEIGHT_DECAY 100

// A setting of SGD and RMSprop.
#define PACELINE_MOMENTUM 101

// A setting of SGD.
#define PACELINE_DAMPENING 102

// A setting of SGD: 0 or 1.
#define PACELINE_NESTEROV 103

// A setting of the Adams and Lion.
#define PACELINE_BETA1 104

// A setting of the Adams and Lion.
#define PACELINE_BETA2 105

// A setting of the Adams, Adagrad and RMSprop.
#define PACELINE_EPS 106

// A setting of every rule: 0 or 1.
#define PACELINE_MAXIMIZE 107

// A setting of every rule: the bits of each moment, 32 (the default), 16 or 8.
#define PACELINE_MOMENT_BITS 108

// A setting of every rule: keeps a moving average of the weights, with this decay.
#define PACELINE_AVERAGE_DECAY 109

// A setting of Adam and AdamW: 0 or 1.
#define PACELINE_AMSGRAD 110

// A setting of NAdam and RAdam: 0 or 1.
#define PACELINE_DECOUPLED_WEIGHT_DECAY 111

// A setting of NAdam.
#define PACELINE_MOMENTUM_DECAY 112

// A setting of RMSprop.
#define PACELINE_ALPHA 113

// A setting of RMSprop: 0 or 1.
#define PACELINE_CENTERED 114

// A setting of Adagrad: PyTorch's `lr_decay`.
#define PACELINE_RATE_DECAY 115

// A setting of Adagrad: PyTorch's `initial_accumulator_value`.
#define PACELINE_INITIAL_SUM 116

// Beating, and within every limit.
#define PACELINE_NODE_ACTIVE 31

// Alive, but past a limit on latency, delivery or silence.
#define PACELINE_NODE_DEGRADED 32

// Silent for too long, failed by hand, or removed.
#define PACELINE_NODE_FAILED 33

// A setting of a cluster or a node: the silence that fails a node. The default is 5.
#define PACELINE_HEARTBEAT_TIMEOUT_SECONDS 200

// A setting of a cluster: fail nodes by phi accrual at this threshold, such as 8.
#define PACELINE_PHI_THRESHOLD 201

// A setting of a cluster: how often sweeps run.
#define PACELINE_SWEEP_INTERVAL_SECONDS 202

// A setting of a cluster: a new sample's weight in the averages. The default is 0.1.
#define PACELINE_SMOOTHING 203

// A setting of a cluster: the average latency above which a node is degraded.
#define PACELINE_MAX_LATENCY_SECONDS 204

// A setting of a cluster: the average delivery ratio below which a node is degraded.
#define PACELINE_MIN_DELIVERY 205

// A setting of a cluster: the silence after which a node is degraded.
#define PACELINE_MAX_SILENCE_SECONDS 206

// A setting of a cluster: how far inside its limits a node recovers. The default is 0.2.
#define PACELINE_HYSTERESIS 207

// A setting of a node, and a metric of it and of the cluster.
#define PACELINE_GPU_MEMORY_BYTES 220

// A setting of a node, and a metric of it and of the cluster.
#define PACELINE_SYSTEM_MEMORY_BYTES 221

// A sample of a node. The metric is the moving average.
#define PACELINE_LATENCY_SECONDS 240

// A sample of a node: the share of messages delivered. The metric is the moving average.
#define PACELINE_DELIVERY 241

// A sample of a node, whose metric is the moving average, or a reading of a device.
#define PACELINE_THROUGHPUT 242

// A sample of a node. The metric is the last one.
#define PACELINE_GPU_USED_BYTES 243

// A metric of a node, and of the cluster's nodes that have not failed.
#define PACELINE_GPU_AVAILABLE_BYTES 260

// A metric of a node: the time since its last heartbeat.
#define PACELINE_SILENCE_SECONDS 261

// A metric of a cluster.
#define PACELINE_ACTIVE_NODES 262

// A metric of a cluster.
#define PACELINE_DEGRADED_NODES 263

// A metric of a cluster.
#define PACELINE_FAILED_NODES 264

// The fewest jobs for its weight.
#define PACELINE_POLICY_LEAST_LOADED 41

// Each in turn.
#define PACELINE_POLICY_ROUND_ROBIN 42

// Each in turn, in proportion to its weight.
#define PACELINE_POLICY_WEIGHTED_ROUND_ROBIN 43

// The best sum of load, peak performance and availability.
#define PACELINE_POLICY_WEIGHTED_SCORE 44

// The lowest product of its jobs and their recent time.
#define PACELINE_POLICY_FASTEST_LATELY 45

// The earliest predicted finish.
#define PACELINE_POLICY_PREDICTIVE 46

// Predictive while the predictions are good, otherwise least loaded.
#define PACELINE_POLICY_ADAPTIVE 47

// A setting of a fleet: the failures in a row that rest a device. The default is 3.
#define PACELINE_REST_AFTER_FAILURES 300

// A setting of a fleet: the length of a first rest. The default is 1.
#define PACELINE_REST_SECONDS 301

// A setting of a device, 1 by default, or what a job reserves of it.
#define PACELINE_CORES 320

// A setting of a device, 0 by default, or what a job reserves of it.
#define PACELINE_MEMORY_BYTES 321

// A setting of a device: its most operations in a second.
#define PACELINE_OPS_PER_SECOND 322

// A setting of a device: its memory bandwidth.
#define PACELINE_MEMORY_BYTES_PER_SECOND 323

// A setting of a device: the jobs that it may hold at once.
#define PACELINE_MAX_JOBS 324

// A setting and a metric of a device: its share of the work. The default is 1.
#define PACELINE_DEVICE_WEIGHT 325

// Of a job: a kind of your own, from 0 to 255. Times are learned for each kind.
#define PACELINE_JOB_KIND 340

// Of a job: its size, in any unit that is the same for its kind.
#define PACELINE_JOB_SIZE 341

// Of a job: your own estimate of its time.
#define PACELINE_JOB_ESTIMATE_SECONDS 342

// A reading of a device, from 0 to 1.
#define PACELINE_UTILIZATION 360

// A reading of a device.
#define PACELINE_MEMORY_USED_BYTES 361

// A reading of a device.
#define PACELINE_TEMPERATURE_CELSIUS 362

// A reading of a device.
#define PACELINE_POWER_WATTS 363

// A metric of a device: the jobs placed on it and not yet released.
#define PACELINE_DEVICE_JOBS 380

// A metric of a device: the memory that its jobs hold.
#define PACELINE_RESERVED_BYTES 381

// A metric of a device: the cores that its jobs hold.
#define PACELINE_RESERVED_CORES 382

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of this thread's last failed call, in UTF-8, or "" if there has been none. It is
// valid until the thread's next failed call, or its end.
const char *paceline_last_error(void);

// The `PACELINE_REVISION` of the library. It serves any header whose own is no higher.
uint32_t paceline_revision(void);

// Begins a store with no tensors, under SGD at 0.01 with momentum 0.9.
PacelineStatus paceline_store_builder_new(struct PacelineStoreBuilder **builder);

// Begins a store from a checkpoint, or from anyone's safetensors model. Settings given
// afterwards replace the saved ones.
PacelineStatus paceline_store_builder_load(const char *path, struct PacelineStoreBuilder **builder);

// Adds a tensor with a copy of `values`, in row-major order and at any address. A scalar has no
// dimensions.
PacelineStatus paceline_store_builder_tensor(struct PacelineStoreBuilder *builder,
                                             const char *name,
                                             const size_t *shape,
                                             size_t dimensions,
                                             const float *values,
                                             size_t len);

// Sets the rule of every tensor that is in no group. `fields` are its settings.
PacelineStatus paceline_store_builder_optimizer(struct PacelineStoreBuilder *builder,
                                                PacelineRule rule,
                                                double rate,
                                                const struct PacelineField *fields,
                                                size_t count);

// Gives the named tensors a rule of their own: no decay for biases, say.
PacelineStatus paceline_store_builder_group(struct PacelineStoreBuilder *builder,
                                            const char *const *names,
                                            size_t tensors,
                                            PacelineRule rule,
                                            double rate,
                                            const struct PacelineField *fields,
                                            size_t count);

// Freezes a tensor: it refuses gradients, and can still be assigned to.
PacelineStatus paceline_store_builder_freeze(struct PacelineStoreBuilder *builder,
                                             const char *name);

// Clips the gradients of every push.
PacelineStatus paceline_store_builder_clip(struct PacelineStoreBuilder *builder,
                                           PacelineClip clip,
                                           double limit);

// Ramps the rates up over `warmup` steps, then takes them along a cosine to `floor` times
// themselves at step `steps`.
PacelineStatus paceline_store_builder_cosine(struct PacelineStoreBuilder *builder,
                                             uint64_t steps,
                                             double floor,
                                             uint64_t warmup);

// Drops the loaded moments, step counts, rules and schedule, to train afresh from the weights.
PacelineStatus paceline_store_builder_reset_optimizer(struct PacelineStoreBuilder *builder);

// Checks everything and makes the store. The builder is unchanged, and keeps the first weights
// in memory until it is freed.
PacelineStatus paceline_store_builder_build(const struct PacelineStoreBuilder *builder,
                                            struct PacelineStore **store);

// Frees a builder.
void paceline_store_builder_free(struct PacelineStoreBuilder *builder);

// Gives the current version: 0 at first, and one more with each push.
PacelineStatus paceline_store_version(const struct PacelineStore *store, uint64_t *version);

// Takes a snapshot of the current version. It copies no tensor.
PacelineStatus paceline_store_snapshot(const struct PacelineStore *store,
                                       struct PacelineSnapshot **snapshot);

// Takes one optimizer step on each of `tensors` tensors, all or nothing. `names`, `gradients`
// and `lens` have an entry for each. `version` and `norm`, which may be null, get the new
// version and the gradients' norm before clipping.
PacelineStatus paceline_store_push(const struct PacelineStore *store,
                                   const char *const *names,
                                   PacelinePrecision precision,
                                   const void *const *gradients,
                                   const size_t *lens,
                                   size_t tensors,
                                   uint64_t *version,
                                   double *norm);

// Sets the learning rate of later pushes. Groups keep their proportion to it.
PacelineStatus paceline_store_set_learning_rate(const struct PacelineStore *store, double rate);

// Saves one version whole, with moments, settings and keys, while pushes go on. The file is
// replaced atomically.
PacelineStatus paceline_store_save(const struct PacelineStore *store, const char *path);

// Frees a store's handle. Its snapshots and pushes stay valid.
void paceline_store_free(struct PacelineStore *store);

// Moves a snapshot to the current version of `store`, without allocating.
PacelineStatus paceline_snapshot_refresh(struct PacelineSnapshot *snapshot,
                                         const struct PacelineStore *store);

// Makes a snapshot of the same version that reads each tensor's moving average, where it has one,
// in place of its weights. Refreshing it goes back to the weights.
PacelineStatus paceline_snapshot_averaged(const struct PacelineSnapshot *snapshot,
                                          struct PacelineSnapshot **averaged);

// Gives its version.
PacelineStatus paceline_snapshot_version(const struct PacelineSnapshot *snapshot,
                                         uint64_t *version);

// Points to a tensor's values, which must not be written. `len` may be null.
PacelineStatus paceline_snapshot_get(const struct PacelineSnapshot *snapshot,
                                     const char *name,
                                     const float **values,
                                     size_t *len);

// Points to a tensor's shape.
PacelineStatus paceline_snapshot_shape(const struct PacelineSnapshot *snapshot,
                                       const char *name,
                                       const size_t **shape,
                                       size_t *dimensions);

// Writes a tensor's values to `copy`, rounded to `precision`. It may be uninitialised, and lie at
// any address.
PacelineStatus paceline_snapshot_copy(const struct PacelineSnapshot *snapshot,
                                      const char *name,
                                      PacelinePrecision precision,
                                      void *copy,
                                      size_t len);

// Gives the number of tensors.
PacelineStatus paceline_snapshot_tensors(const struct PacelineSnapshot *snapshot, size_t *tensors);

// Gives the name of the tensor at `index`, as text.
PacelineStatus paceline_snapshot_name(const struct PacelineSnapshot *snapshot,
                                      size_t index,
                                      char *buffer,
                                      size_t capacity,
                                      size_t *size);

// Gives 1 if these weights contain the push with this key, or else 0.
PacelineStatus paceline_snapshot_has_key(const struct PacelineSnapshot *snapshot,
                                         uint64_t source,
                                         uint64_t number,
                                         int32_t *done);

// Writes the weights alone to a safetensors file, as PyTorch's `load_state_dict` takes them.
PacelineStatus paceline_snapshot_export(const struct PacelineSnapshot *snapshot,
                                        const char *path,
                                        PacelinePrecision precision);

// Frees a snapshot.
void paceline_snapshot_free(struct PacelineSnapshot *snapshot);

// Makes an empty push to `store`. It can be filled and committed any number of times.
PacelineStatus paceline_push_new(const struct PacelineStore *store, struct PacelinePush **push);

// Adds a tensor's gradient. Its length is checked by the commit.
PacelineStatus paceline_push_gradient(struct PacelinePush *push,
                                      const char *name,
                                      PacelinePrecision precision,
                                      const void *values,
                                      size_t len);

// Adds values to set a tensor to, such as batch-norm statistics. They may lie at any address.
PacelineStatus paceline_push_assign(struct PacelinePush *push,
                                    const char *name,
                                    PacelinePrecision precision,
                                    const void *values,
                                    size_t len);

// Adds a key, such as an epoch and a batch. A push whose keys are all done is a duplicate.
PacelineStatus paceline_push_key(struct PacelinePush *push, uint64_t source, uint64_t number);

// Multiplies the gradients before clipping: by the reciprocal of a loss scale, say.
PacelineStatus paceline_push_scale(struct PacelinePush *push, double scale);

// Refuses the push if more than `max_staleness` versions have come since `snapshot`.
PacelineStatus paceline_push_computed_on(struct PacelinePush *push,
                                         const struct PacelineSnapshot *snapshot,
                                         uint64_t max_staleness);

// Applies all of the push or none, and either way leaves it empty. `version` and `norm` are as
// in `paceline_store_push`, and 0 for a duplicate, which succeeds and changes nothing.
PacelineStatus paceline_push_commit(struct PacelinePush *push, uint64_t *version, double *norm);

// Frees a push. What was not committed is not applied.
void paceline_push_free(struct PacelinePush *push);

// Makes the state of `len` weights. `fields` are the rule's settings.
PacelineStatus paceline_state_new(PacelineRule rule,
                                  double rate,
                                  const struct PacelineField *fields,
                                  size_t count,
                                  size_t len,
                                  struct PacelineState **state);

// Updates `len` weights from as many values of `gradient`, which must not overlap them. A
// gradient that is not finite, or would overflow, changes nothing. `flags` is 0 or
// `PACELINE_STEP_UNGUARDED`. `norm`, which may be null, gets the gradient's norm before clipping.
PacelineStatus paceline_state_step(struct PacelineState *state,
                                   float *weights,
                                   PacelinePrecision precision,
                                   const void *gradient,
                                   size_t len,
                                   uint32_t flags,
                                   double *norm);

// As `paceline_state_step`, and in the same pass writes the new weights to a third array,
// `copy`, rounded to `copy_precision`. It may be uninitialised, and lie at any address.
PacelineStatus paceline_state_step_and_copy(struct PacelineState *state,
                                            float *weights,
                                            PacelinePrecision precision,
                                            const void *gradient,
                                            PacelinePrecision copy_precision,
                                            void *copy,
                                            size_t len,
                                            uint32_t flags,
                                            double *norm);

// Gives the L2 norm of a gradient before any scale, to clip across several tensors.
PacelineStatus paceline_state_norm(const struct PacelineState *state,
                                   PacelinePrecision precision,
                                   const void *gradient,
                                   size_t len,
                                   double *norm);

// Gives the number of weights that the state is for.
PacelineStatus paceline_state_len(const struct PacelineState *state, size_t *len);

// Gives the steps taken so far.
PacelineStatus paceline_state_steps(const struct PacelineState *state, uint64_t *steps);

// Sets the learning rate of later steps.
PacelineStatus paceline_state_set_learning_rate(struct PacelineState *state, double rate);

// Multiplies every later gradient by `scale`, before clipping.
PacelineStatus paceline_state_set_gradient_scale(struct PacelineState *state, double scale);

// Clips every later gradient. Both kinds of norm span this one tensor.
PacelineStatus paceline_state_set_clip(struct PacelineState *state,
                                       PacelineClip clip,
                                       double limit);

// Saves the moments, step count and settings. The weights are yours to save.
PacelineStatus paceline_state_save(const struct PacelineState *state, const char *path);

// Loads what `paceline_state_save` wrote.
PacelineStatus paceline_state_load(const char *path, struct PacelineState **state);

// Frees a state.
void paceline_state_free(struct PacelineState *state);

// Makes a state with no groups and no tensors.
PacelineStatus paceline_model_state_new(struct PacelineModelState **state);

// Adds a group of tensors that share a rule. `fields` are its settings. `group`, which may be
// null, gets its number.
PacelineStatus paceline_model_state_add_group(struct PacelineModelState *state,
                                              PacelineRule rule,
                                              double rate,
                                              const struct PacelineField *fields,
                                              size_t count,
                                              size_t *group);

// Replaces every setting of a group. The rule must keep the same moments, which are converted if
// their bits change.
PacelineStatus paceline_model_state_set_group(struct PacelineModelState *state,
                                              size_t group,
                                              PacelineRule rule,
                                              double rate,
                                              const struct PacelineField *fields,
                                              size_t count);

// Sets the learning rate of a group.
PacelineStatus paceline_model_state_set_learning_rate(struct PacelineModelState *state,
                                                      size_t group,
                                                      double rate);

// Adds a tensor of `len` weights in `precision` to a group. Half-precision weights lose no small
// update: the state keeps the rest of their bits. `tensor`, which may be null, gets its number.
PacelineStatus paceline_model_state_add_tensor(struct PacelineModelState *state,
                                               const char *name,
                                               PacelinePrecision precision,
                                               size_t len,
                                               size_t group,
                                               size_t *tensor);

// Gives the number of the tensor with this name.
PacelineStatus paceline_model_state_index(const struct PacelineModelState *state,
                                          const char *name,
                                          size_t *tensor);

// Clips the gradients of every later step.
PacelineStatus paceline_model_state_set_clip(struct PacelineModelState *state,
                                             PacelineClip clip,
                                             double limit);

// Multiplies every later gradient by `scale`, before clipping.
PacelineStatus paceline_model_state_set_gradient_scale(struct PacelineModelState *state,
                                                       double scale);

// Gives the steps that a tensor has taken.
PacelineStatus paceline_model_state_steps(const struct PacelineModelState *state,
                                          size_t tensor,
                                          uint64_t *steps);

// Sets the steps that a tensor has taken, which its bias corrections go by.
PacelineStatus paceline_model_state_set_steps(struct PacelineModelState *state,
                                              size_t tensor,
                                              uint64_t steps);

// Copies one moment of a tensor into `values`, as `len` floats. Adam's are 0 for the mean and 1
// for the mean square.
PacelineStatus paceline_model_state_moment(const struct PacelineModelState *state,
                                           size_t tensor,
                                           size_t moment,
                                           void *values,
                                           size_t len);

// Sets all `count` moments of a tensor, from `len` floats each at any address.
PacelineStatus paceline_model_state_set_moments(struct PacelineModelState *state,
                                                size_t tensor,
                                                const float *const *moments,
                                                size_t count,
                                                size_t len);

// Copies the moving average of a tensor's weights into `values`, as `len` floats. There is none
// until it has taken a step with `PACELINE_AVERAGE_DECAY`.
PacelineStatus paceline_model_state_averaged_weights(const struct PacelineModelState *state,
                                                     size_t tensor,
                                                     void *values,
                                                     size_t len);

// Frees a model's state.
void paceline_model_state_free(struct PacelineModelState *state);

// Steps `count` tensors together, all or nothing; the others sit out. `tensors` has their numbers,
// and `weights`, `weight_precisions`, `gradients` and `lens` an entry for each.
// `gradient_precision` is that of the gradients. No weights may overlap another array. `flags` is
// 0 or `PACELINE_STEP_UNGUARDED`. `norm`, which may be null, gets the norm of all the gradients
// before clipping.
PacelineStatus paceline_model_state_step(struct PacelineModelState *state,
                                         const size_t *tensors,
                                         void *const *weights,
                                         const PacelinePrecision *weight_precisions,
                                         PacelinePrecision gradient_precision,
                                         const void *const *gradients,
                                         const size_t *lens,
                                         size_t count,
                                         uint32_t flags,
                                         double *norm);

// The first half of a step: gives the sum of the gradients' squares, before any scale.
PacelineStatus paceline_model_state_measure(const struct PacelineModelState *state,
                                            const size_t *tensors,
                                            PacelinePrecision gradient_precision,
                                            const void *const *gradients,
                                            const size_t *lens,
                                            size_t count,
                                            double *squares);

// The second half of a step. `squares` is what `paceline_model_state_measure` gave, to which a
// sharded model adds that of the other ranks.
PacelineStatus paceline_model_state_apply(struct PacelineModelState *state,
                                          const size_t *tensors,
                                          void *const *weights,
                                          const PacelinePrecision *weight_precisions,
                                          PacelinePrecision gradient_precision,
                                          const void *const *gradients,
                                          const size_t *lens,
                                          size_t count,
                                          double squares,
                                          uint32_t flags,
                                          double *norm);

// Starts `count - 1` threads, since the caller is one.
PacelineStatus paceline_threads_new(size_t count, struct PacelineThreads **threads);

// Shares the pushes of the store with `threads`.
PacelineStatus paceline_store_builder_threads(struct PacelineStoreBuilder *builder,
                                              const struct PacelineThreads *threads);

// Shares later steps with `threads`.
PacelineStatus paceline_state_set_threads(struct PacelineState *state,
                                          const struct PacelineThreads *threads);

// Shares later steps with `threads`, across and within tensors.
PacelineStatus paceline_model_state_set_threads(struct PacelineModelState *state,
                                                const struct PacelineThreads *threads);

// Frees the handle of some threads.
void paceline_threads_free(struct PacelineThreads *threads);

// Saves a store, a state and a model's state, any of which may be null, as one file that is
// replaced atomically. `keys` and `values` are `count` texts of your own to save with them.
PacelineStatus paceline_checkpoint_save(const char *path,
                                        const struct PacelineStore *store,
                                        const struct PacelineState *state,
                                        const struct PacelineModelState *model_state,
                                        const char *const *keys,
                                        const char *const *values,
                                        size_t count);

// Reads a checkpoint, or anyone's safetensors model as a store.
PacelineStatus paceline_checkpoint_load(const char *path, struct PacelineCheckpoint **checkpoint);

// Copies the text that was saved under `key` into `buffer`. `size` gets the bytes that it needs,
// with its final zero; a `capacity` of 0 asks only for that.
PacelineStatus paceline_checkpoint_metadata(struct PacelineCheckpoint *checkpoint,
                                            const char *key,
                                            char *buffer,
                                            size_t capacity,
                                            size_t *size);

// Takes the store out, to be given any new settings and built.
PacelineStatus paceline_checkpoint_take_store(struct PacelineCheckpoint *checkpoint,
                                              struct PacelineStoreBuilder **builder);

// Takes the state out.
PacelineStatus paceline_checkpoint_take_state(struct PacelineCheckpoint *checkpoint,
                                              struct PacelineState **state);

// Takes the model's state out.
PacelineStatus paceline_checkpoint_take_model_state(struct PacelineCheckpoint *checkpoint,
                                                    struct PacelineModelState **state);

// Frees a checkpoint, with whatever has not been taken out.
void paceline_checkpoint_free(struct PacelineCheckpoint *checkpoint);

// Makes a cluster with no nodes. `fields` are its settings.
PacelineStatus paceline_cluster_new(const struct PacelineField *fields,
                                    size_t count,
                                    struct PacelineCluster **cluster);

// Adds an active node, in place of any of the same name. `fields` are its settings.
PacelineStatus paceline_cluster_register(const struct PacelineCluster *cluster,
                                         const char *name,
                                         const struct PacelineField *fields,
                                         size_t count,
                                         struct PacelineNode **node);

// Gives a new handle to the node of this name.
PacelineStatus paceline_cluster_find(const struct PacelineCluster *cluster,
                                     const char *name,
                                     struct PacelineNode **node);

// Removes the node of this name.
PacelineStatus paceline_cluster_remove(const struct PacelineCluster *cluster, const char *name);

// Judges every node. `changes`, which may be null, gets how many statuses this changed.
PacelineStatus paceline_cluster_sweep(const struct PacelineCluster *cluster, size_t *changes);

// Starts a thread that sweeps at the cluster's interval.
PacelineStatus paceline_cluster_start_sweeper(const struct PacelineCluster *cluster,
                                              struct PacelineSweeper **sweeper);

// Gives a metric of the whole cluster.
PacelineStatus paceline_cluster_metric(const struct PacelineCluster *cluster,
                                       PacelineKey key,
                                       double *value);

// Gives a readable summary with a line for each node, as text. Its size changes with the
// nodes.
PacelineStatus paceline_cluster_report(const struct PacelineCluster *cluster,
                                       char *buffer,
                                       size_t capacity,
                                       size_t *size);

// Frees a cluster's handle. Its nodes and sweepers stay valid.
void paceline_cluster_free(struct PacelineCluster *cluster);

// Stops the thread, waits for it, and frees the handle.
void paceline_sweeper_free(struct PacelineSweeper *sweeper);

// Records a heartbeat with any samples in `fields`: all of it, or nothing.
PacelineStatus paceline_node_heartbeat(const struct PacelineNode *node,
                                       const struct PacelineField *fields,
                                       size_t count);

// Records samples that are no sign of life, such as what a peer measured of the node.
PacelineStatus paceline_node_record(const struct PacelineNode *node,
                                    const struct PacelineField *fields,
                                    size_t count);

// Gives a node's status.
PacelineStatus paceline_node_status(const struct PacelineNode *node, PacelineNodeStatus *status);

// Gives a metric of a node, or NaN for an average with no sample yet.
PacelineStatus paceline_node_metric(const struct PacelineNode *node,
                                    PacelineKey key,
                                    double *value);

// Fails a node until it is recovered, whatever its heartbeats say.
PacelineStatus paceline_node_fail(const struct PacelineNode *node);

// Makes a failed node active.
PacelineStatus paceline_node_recover(const struct PacelineNode *node);

// Frees a node's handle. The node stays in its cluster.
void paceline_node_free(struct PacelineNode *node);

// Makes a fleet with no devices. `fields` are its settings.
PacelineStatus paceline_fleet_new(PacelinePolicy policy,
                                  const struct PacelineField *fields,
                                  size_t count,
                                  struct PacelineFleet **fleet);

// Adds a device, in place of any of the same name. `fields` are its settings. Unless `node` is
// null, the device takes no jobs while that node has failed.
PacelineStatus paceline_fleet_register(const struct PacelineFleet *fleet,
                                       const char *name,
                                       const struct PacelineNode *node,
                                       const struct PacelineField *fields,
                                       size_t count,
                                       struct PacelineDevice **device);

// Removes the device of this name.
PacelineStatus paceline_fleet_remove(const struct PacelineFleet *fleet, const char *name);

// Chooses a device for the job that `fields` describe, and reserves its needs there, without
// waiting. `device_id`, which may be null, gets that device's id.
PacelineStatus paceline_fleet_place(const struct PacelineFleet *fleet,
                                    const struct PacelineField *fields,
                                    size_t count,
                                    uint64_t *device_id,
                                    struct PacelineReservation **reservation);

// Frees a fleet's handle. Its devices and reservations stay valid.
void paceline_fleet_free(struct PacelineFleet *fleet);

// Gives the number that tells this device from every other of its fleet.
PacelineStatus paceline_device_id(const struct PacelineDevice *device, uint64_t *id);

// Records the readings in `fields`: all of them, or none.
PacelineStatus paceline_device_record(const struct PacelineDevice *device,
                                      const struct PacelineField *fields,
                                      size_t count);

// Gives a metric of a device, or its last reading of that key: NaN if it has reported none.
PacelineStatus paceline_device_metric(const struct PacelineDevice *device,
                                      PacelineKey key,
                                      double *value);

// Sets a device's weight. At 0 it keeps its jobs and takes no more.
PacelineStatus paceline_device_set_weight(const struct PacelineDevice *device, double weight);

// Switches a device off with 0, so that it takes no jobs, or on again with any other number.
PacelineStatus paceline_device_set_online(const struct PacelineDevice *device, int32_t online);

// Frees a device's handle. The device stays in its fleet.
void paceline_device_free(struct PacelineDevice *device);

// Says that the job begins to run now, so that its wait is not learned as part of its time.
PacelineStatus paceline_reservation_start(struct PacelineReservation *reservation);

// Releases the device, which learns the job's time. `seconds`, which may be null, gets that
// time. The handle must still be freed.
PacelineStatus paceline_reservation_finish(struct PacelineReservation *reservation,
                                           double *seconds);

// Releases the device, and holds the failure against it. The handle must still be freed.
PacelineStatus paceline_reservation_fail(struct PacelineReservation *reservation);

// Frees a reservation, and releases the device if the job has neither finished nor failed.
void paceline_reservation_free(struct PacelineReservation *reservation);

// Takes `name` for `tensors` tensors, to be published in `precision` to at most `max_followers`.
// `names`, `shapes` and `dimensions` have an entry for each. Followers wait for its first version.
PacelineStatus paceline_publisher_new(const char *name,
                                      PacelinePrecision precision,
                                      size_t max_followers,
                                      const char *const *names,
                                      const size_t *const *shapes,
                                      const size_t *dimensions,
                                      size_t tensors,
                                      struct PacelinePublisher **publisher);

// Publishes a copy of `tensors` arrays of `precision` as one version. A tensor that is not named
// keeps its values. `version`, which may be null, gets its number: 0 at first.
PacelineStatus paceline_publisher_publish(struct PacelinePublisher *publisher,
                                          const char *const *names,
                                          PacelinePrecision precision,
                                          const void *const *values,
                                          const size_t *lens,
                                          size_t tensors,
                                          uint64_t *version);

// Frees a publisher and its name. Followers keep the versions that they hold.
void paceline_publisher_free(struct PacelinePublisher *publisher);

// Publishes `store` under `name`, in `precision` and to at most `max_followers`, now and after each
// change.
PacelineStatus paceline_publication_new(const struct PacelineStore *store,
                                        const char *name,
                                        PacelinePrecision precision,
                                        size_t max_followers,
                                        struct PacelinePublication **publication);

// Returns once followers can take the store's present version, or says why they cannot.
PacelineStatus paceline_publication_flush(const struct PacelinePublication *publication);

// Publishes the last version, stops the threads and frees the name.
void paceline_publication_free(struct PacelinePublication *publication);

// Waits up to `timeout_seconds` for a live publisher named `name`, and takes its newest version.
PacelineStatus paceline_follower_new(const char *name,
                                     double timeout_seconds,
                                     struct PacelineFollower **follower);

// Takes the newest version, of the publisher or of its successor, and never waits. `version`, which
// may be null, gets its number.
PacelineStatus paceline_follower_refresh(struct PacelineFollower *follower, uint64_t *version);

// As `paceline_follower_refresh`, but sleeps until there is another version than the one held.
PacelineStatus paceline_follower_wait_newer(struct PacelineFollower *follower,
                                            double timeout_seconds,
                                            uint64_t *version);

// Gives 1 if the publisher of the version held still lives, or else 0.
PacelineStatus paceline_follower_is_publisher_alive(const struct PacelineFollower *follower,
                                                    int32_t *alive);

// Points to a tensor's values, which must not be written, and gives their precision. `len` may be
// null.
PacelineStatus paceline_follower_get(const struct PacelineFollower *follower,
                                     const char *name,
                                     PacelinePrecision *precision,
                                     const void **values,
                                     size_t *len);

// As `paceline_store_push`, to the published store. `keys` has `key_count` pairs of a source and a
// number, one after the other. `version`, which may be null, gets the new version, or 0 for a
// duplicate. After `PACELINE_ERROR_TIMEOUT` or `PACELINE_ERROR_GONE` the push may have been
// applied, and sending it again is safe if it has keys.
PacelineStatus paceline_follower_push(struct PacelineFollower *follower,
                                      const char *const *names,
                                      PacelinePrecision precision,
                                      const void *const *gradients,
                                      const size_t *lens,
                                      size_t tensors,
                                      const uint64_t *keys,
                                      size_t key_count,
                                      double timeout_seconds,
                                      uint64_t *version);

// Frees a follower, and with it its hold on a version.
void paceline_follower_free(struct PacelineFollower *follower);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PACELINE_H */
