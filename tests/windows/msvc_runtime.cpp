// Halide's Windows objects expect these from Microsoft's runtime, and MinGW's lacks them.
extern "C" {
int _fltused = 0;
}

asm(".text\n"
    ".globl __chkstk\n"
    "__chkstk: jmp ___chkstk_ms");
