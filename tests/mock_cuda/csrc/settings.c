/* Reads the MOCK_CUDA_* variables when the library is loaded. */
#include "mock.h"

#include <limits.h>
#include <unistd.h>

Settings settings;

static void reject(const char *name, const char *expected) {
  fprintf(stderr, "Error: %s=%s must be %s.\n", name, getenv(name), expected);
  _exit(2);
}

static const char *get_variable(const char *name, const char *fallback) {
  const char *text = getenv(name);
  return text && *text ? text : fallback;
}

static long read_number(const char *name, long fallback) {
  const char *text = get_variable(name, NULL);
  if (!text) return fallback;
  char *end;
  long number = strtol(text, &end, 10);
  if (*end || number < 0) reject(name, "a whole number");
  return number;
}

static void read_card_sizes(void) {
  const char *expected = "a size in MiB, or one for each card with commas between";
  const char *text = get_variable("MOCK_CUDA_MIB", "81000");
  int count = 0;
  for (;;) {
    char *end;
    long mib = strtol(text, &end, 10);
    if (mib <= 0 || count == settings.cards || (*end && *end != ',')) reject("MOCK_CUDA_MIB", expected);
    settings.card_bytes[count++] = (size_t)mib << 20;
    if (!*end) break;
    text = end + 1;
  }
  if (count != 1 && count != settings.cards) reject("MOCK_CUDA_MIB", expected);
  for (int card = count; card < settings.cards; card++) settings.card_bytes[card] = settings.card_bytes[0];
}

/* The priority puts this before the other constructors, which use the settings.
 * A fork with variables of its own calls it again, before it uses a card. */
__attribute__((constructor(101))) void mock_cuda_read_settings(void) {
  long cards = read_number("MOCK_CUDA_CARDS", 1);
  if (cards < 1 || cards > MAX_CARDS) reject("MOCK_CUDA_CARDS", "from 1 to 8");
  settings.cards = cards;
  read_card_sizes();
  settings.capability = read_number("MOCK_CUDA_CAPABILITY", 90);
  if (settings.capability < 70) reject("MOCK_CUDA_CAPABILITY", "70 or more, such as 90 for 9.0");
  settings.move_limit = read_number("MOCK_CUDA_MOVE_LIMIT", LONG_MAX);
  settings.nccl_timeout_seconds = read_number("MOCK_CUDA_NCCL_TIMEOUT", 600);
  settings.trace = read_number("MOCK_CUDA_TRACE", 0);

  /* Child processes that must stay off the cards hide them in this way. */
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && (!*visible || *visible == '-')) settings.cards = 0;
}
