"""The samplers, which pick the core, and the functions that run one."""
