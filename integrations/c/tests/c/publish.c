// Publishers, and followers in this process and in another.

#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static char name[64];
static const char *const w[] = {"w"};
static const size_t two[] = {2};

static float first(const PacelineFollower *follower) {
  PacelinePrecision precision;
  const void *values;
  size_t len;
  OK(paceline_follower_get(follower, "w", &precision, &values, &len));
  CHECK(precision == PACELINE_F32 && len == 2);
  return *(const float *)values;
}

static void arrays(void) {
  PacelinePublisher *publisher, *rival;
  PacelineFollower *follower, *extra;
  const size_t *shapes[] = {two}, dimensions[] = {1};
  const void *values[] = {(float[]){1, 2}}, *found;
  PacelinePrecision precision;
  uint64_t version;
  int32_t alive;
  FAILS(TIMEOUT, name, paceline_follower_new(name, 0, &follower));
  FAILS(ARGUMENT, "timeout_seconds", paceline_follower_new(name, -1, &follower));
  OK(paceline_publisher_new(name, PACELINE_BF16, 1, w, shapes, dimensions, 1, &publisher));
  FAILS(IN_USE, "live publisher",
        paceline_publisher_new(name, PACELINE_F32, 1, w, shapes, dimensions, 1, &rival));
  OK(paceline_publisher_publish(publisher, w, PACELINE_F32, values, two, 1, NULL));
  OK(paceline_follower_new(name, 0, &follower));
  FAILS(IN_USE, "max_followers", paceline_follower_new(name, 0, &extra));

  values[0] = (float[]){3, 4};
  OK(paceline_publisher_publish(publisher, w, PACELINE_F32, values, two, 1, NULL));
  OK(paceline_follower_get(follower, "w", &precision, &found, NULL));
  CHECK(precision == PACELINE_BF16 && *(const uint16_t *)found == 0x3F80);
  CHECK(paceline_follower_refresh(follower, &version) == PACELINE_OK && version == 1);
  CHECK(paceline_follower_is_publisher_alive(follower, &alive) == PACELINE_OK && alive);

  paceline_publisher_free(publisher);
  CHECK(paceline_follower_is_publisher_alive(follower, &alive) == PACELINE_OK && !alive);
  FAILS(GONE, "ended", paceline_follower_wait_newer(follower, 0, NULL));
  OK(paceline_follower_get(follower, "w", &precision, &found, NULL));
  CHECK(*(const uint16_t *)found == 0x4040);
  paceline_follower_free(follower);
}

static void push_twice(void) {
  PacelineFollower *follower;
  const void *gradients[] = {(float[]){3, 0}};
  const uint64_t key[] = {0, 7};
  uint64_t version;
  OK(paceline_follower_new(name, 60, &follower));
  FAILS(NULL, "names",
        paceline_follower_push(follower, NULL, PACELINE_F32, gradients, two, 1, NONE, 0, NULL));
  FAILS(NULL, "keys",
        paceline_follower_push(follower, w, PACELINE_F32, gradients, two, 1, NULL, 1, 0, NULL));
  FAILS(NULL, "name", paceline_follower_get(follower, NULL, &(int32_t){0}, gradients, NULL));
  OK(paceline_follower_push(follower, w, PACELINE_F32, gradients, two, 1, key, 1, 60, &version));
  CHECK(version == 1 && first(follower) == 0);
  OK(paceline_follower_push(follower, w, PACELINE_F32, gradients, two, 1, key, 1, 60, &version));
  CHECK(version == 0);
  OK(paceline_follower_wait_newer(follower, 60, &version));
  CHECK(version == 1 && first(follower) == -3);
  paceline_follower_free(follower);
}

int main(void) {
  snprintf(name, sizeof name, "c-test-%ld", (long)getpid());
  arrays();
  if (fork() == 0) {
    push_twice();
    return 0;
  }
  PacelineStoreBuilder *builder = zeros();
  PacelineStore *store;
  PacelinePublication *publication;
  int status;
  OK(paceline_store_builder_build(builder, &store));
  OK(paceline_publication_new(store, name, PACELINE_F32, 4, &publication));
  wait(&status);
  OK(paceline_publication_flush(publication));
  paceline_publication_free(publication);
  paceline_store_free(store);
  paceline_store_builder_free(builder);
  CHECK(status == 0);
  return 0;
}
