/* Embeds the compiled kernels. */
  .section .rodata.tensord_fatbin, "a"
  .balign 64
  .globl tensord_fatbin
  .hidden tensord_fatbin
tensord_fatbin:
  .incbin "kernels.fatbin"

  .section .note.GNU-stack, "", %progbits
