"""The schedule `specialized`, in Gluon: one kernel for 4-bit weights, and one for dense ones."""
