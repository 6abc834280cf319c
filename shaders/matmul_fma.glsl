// The product's teams as single threads, whose fragments are four neighbouring results.

T sums[FRAGMENTS.x][FRAGMENTS.y][4];

// B is staged with the four columns of a fragment far apart, so that neighbouring threads
// read neighbouring rows, which lie in different banks.
const int QUADS = TILE.y / 4;
int column_of(int staged_row) {
    return remainder(staged_row, QUADS) * 4 + quotient(staged_row, QUADS);
}

void stage_vector(int index, T values[4]) {
    uvec4 words;
    [[unroll]] for (int i = 0; i < 4; i++) words[i] = to_bits_{{ type }}32(values[i]);
    staged[index] = words;
}

void clear_sums() {
    [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) sums[i][j] = T[4](T(0), T(0), T(0), T(0));
    }
}

void add_products(inout T sum, uvec4 a, uvec4 b) {
    [[unroll]] for (int k = 0; k < 4; k++) sum += from_bits_{{ type }}32(a[k]) * from_bits_{{ type }}32(b[k]);
}

void multiply(ivec3 team, int a_start, int b_start) {
    [[{{ "unroll" if unroll else "dont_unroll" }}]] for (int k = 0; k < FRAGMENTS.z; k++) {
        int vector = k * TEAMS.z + team.z;
        uvec4 a[FRAGMENTS.x];
        [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) {
            a[i] = staged[a_start + (i * TEAMS.x + team.x) * OPERAND_STRIDE + vector];
        }
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            [[unroll]] for (int column = 0; column < 4; column++) {
                int row = column * QUADS + j * TEAMS.y + team.y;
                uvec4 b = staged[b_start + row * OPERAND_STRIDE + vector];
                [[unroll]] for (int i = 0; i < FRAGMENTS.x; i++) add_products(sums[i][j][column], a[i], b);
            }
        }
    }
}

void stage_sums(ivec3 team, int pass) {
    const int PER_PASS = FRAGMENTS.x / PASSES;
    [[unroll]] for (int i = 0; i < PER_PASS; i++) {
        int row = team.z * BAND_ROWS + i * TEAMS.x + team.x;
        [[unroll]] for (int j = 0; j < FRAGMENTS.y; j++) {
            stage_vector(row * RESULT_STRIDE + j * TEAMS.y + team.y, sums[pass * PER_PASS + i][j]);
        }
    }
}
