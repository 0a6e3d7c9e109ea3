//! Probes of each primitive, which hold the simulator against a GPU.
