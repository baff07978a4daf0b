"""The part of `cumm` that spconv's voxelizers take and return."""
