//! The data paths of Berth's gateway and tunnel.
