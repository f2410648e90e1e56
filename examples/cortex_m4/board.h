/* What the firmware needs from its board. */
#include <stddef.h>

void board_read_sensor(void *to, size_t bytes);
void board_store(const void *from, size_t bytes); /* In memory that outlasts a loss of power. */
void board_recall(void *to, size_t bytes);
void board_print(const char *text);
void board_print_number(unsigned number);
_Noreturn void board_exit(int status);
