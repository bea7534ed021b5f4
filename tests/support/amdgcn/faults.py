"""What stops an emulated kernel."""


class Fault(Exception):
    def at(self, kernel, instruction):
        """The same fault, saying where it happened."""
        return type(self)(f"{self}, at `{instruction.text}` in {kernel.name} {instruction.source}")


class UnknownInstruction(Fault):
    """Or an operand or modifier whose meaning the emulator does not know."""


class OutOfBounds(Fault):
    pass


class MissingWait(Fault):
    """Something depends on a memory access that no s_waitcnt has waited for."""


class BadOperand(Fault):
    """The hardware's result would be undefined."""


class Hang(Fault):
    pass
