"""The entry stub: one piece of machine code that CPython calls in place of a function's `__call__`.

It tries the function's programs in turn. A program is a table of words: instructions, each the address of a
handler and then its operands. Those before `commit` compare the arguments with an accepted call's, and
any difference moves on to the next program, and at last to Python. Those after it allocate the results and
run the plan. An operand is two words, (slot, constant), and means a word of the frame plus the constant.
"""
