// Rows that are not aligned cannot be stored in vectors. Neighbouring threads then finish
// neighbouring results, one each, so that a store fills whole sectors of the cache.

void finish_band(int item, ivec2 corner, ivec3 warp, int pass) {
    if (pass > 0) barrier();
    stage_sums(warp, pass);
    barrier();
    for (int slot = THREAD; slot < BAND_ROWS * TILE.y; slot += THREADS) {
        ivec2 own = ivec2(quotient(slot, TILE.y), remainder(slot, TILE.y));
        T total;
        [[unroll]] for (int k_warp = 0; k_warp < WARPS.z; k_warp++) {
            int index = (k_warp * BAND_ROWS + own.x) * RESULT_STRIDE + quotient(own.y, 4);
            T partial = from_bits_{{ type }}32(staged[index][remainder(own.y, 4)]);
            total = k_warp == 0 ? partial : total + partial;
        }
        ivec2 at = corner + own + ivec2(pass * BAND_ROWS, 0);
        store(item, at.x, at.y, T[](total), prefetch_store(item, at.x, at.y));
    }
}
