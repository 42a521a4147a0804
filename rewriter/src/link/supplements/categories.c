/* A static `setlocale` loads only the categories whose members are linked, and `strftime` and `strcoll` bring in none.
   This function brings in them all. */

__asm__(".globl nl_langinfo");
