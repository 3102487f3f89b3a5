//! What Berth runs on a tenant's nodes.
