//! The gateway role: one port for all tenants.
