"""An emulator of the AMDGCN code that Triton compiles, for CDNA 2 to 4 and RDNA 3 to 4.

decode.py    assembly text to instructions, and the kernel's descriptor
waves.py     the registers of the resident waves, and access to operands
scalar.py    SALU instructions
vector.py    VALU instructions, whose tables are in arithmetic.py
lanes.py     instructions that cross lanes
matrix.py    MFMA and WMMA
formats.py   bf16 and fp8
memory.py    global memory, LDS and scratch, with their bounds; access.py has their instructions
waitcnt.py   which loads are still in flight
execute.py   basic blocks, dispatch and the order in which waves run
hip.py       a libamdhip64.so (hip.c) whose launches run here
card.py      puts tuner's kernels on that library; process.py gives them a process of their own
cases.py     the shapes and configs that are checked; __main__.py runs many of them

An instruction is bound once to a step: a function of `Waves` that does it for every lane of every
selected wave with a few numpy calls. Caches, time and the hazards that s_nop covers are not
modelled. Float arithmetic is IEEE's, so it is closer than the hardware's approximations.
"""
