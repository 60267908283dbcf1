/* A z-buffer rasteriser and a pixel shader. In C, because NumPy would take longer per image than DINOv2 does. */
#include <math.h>
#include <stdlib.h>

/* camera.py passes flat arrays in these layouts. MeshBuilder.add_material and add_decal document the fields. */
typedef struct { float v[3]; } Vector;
typedef struct { float colour[3], pattern_colour[3], gloss, noise, frequency; } Material;
typedef struct { float centre[3], half_size[3], roundness, shear, x_period, y_period, base_material, material; } Decal;
typedef struct { int indices[3], material; } Triangle;
typedef struct { Vector camera_position, sun_direction; float ambient_intensity, sun_intensity; } Lighting;

typedef struct {
    float inverse_depth; /* larger is nearer */
    float weights[2];    /* the barycentric weights of the first two vertices */
    int triangle_id;     /* the triangle's index + 1, or 0 if no triangle covers the pixel */
} Fragment;

enum { SHADOW_MAP_SIZE = 128, ENVIRONMENT_MAP_SIZE = 64 };

static float compute_dot(Vector a, Vector b) { return a.v[0] * b.v[0] + a.v[1] * b.v[1] + a.v[2] * b.v[2]; }

static float clamp_value(float value, float minimum, float maximum) { return fminf(fmaxf(value, minimum), maximum); }

static Vector scale_vector(Vector a, float factor) {
    for (int k = 0; k < 3; k++) a.v[k] *= factor;
    return a;
}

static Vector subtract_vectors(Vector a, Vector b) {
    for (int k = 0; k < 3; k++) a.v[k] -= b.v[k];
    return a;
}

static Vector normalize_vector(Vector a) { return scale_vector(a, 1 / sqrtf(compute_dot(a, a) + 1e-30f)); }

/* Return the barycentric interpolation of the per-vertex `values` at the three `indices`. */
static Vector interpolate_attribute(const Vector *values, const int *indices, const float *weights) {
    Vector result;
    for (int k = 0; k < 3; k++)
        result.v[k] = values[indices[0]].v[k] * weights[0] + values[indices[1]].v[k] * weights[1]
            + values[indices[2]].v[k] * (1 - weights[0] - weights[1]);
    return result;
}

/* Return a smoothed triangle wave of period 1, in [-1, 1]. */
static float evaluate_wave(float x) {
    x = fabsf(x - floorf(x) - .5f) * 2;
    return x * x * (6 - 4 * x) - 1;
}

/* Return smooth noise in [-1, 1], from phase-modulated waves. */
static float evaluate_noise(Vector point, float frequency) {
    float x = point.v[0] * frequency;
    float y = point.v[1] * frequency;
    float z = point.v[2] * frequency;
    return .5f * (evaluate_wave(.7f * x + .4f * evaluate_wave(.83f * y + .31f * z) + .5f * z)
        + evaluate_wave(.9f * y + .45f * evaluate_wave(.61f * z - .53f * x) - .23f * x));
}

/* Return the nearest fragment at each of `size` * `size` pixels. The caller frees the result.
 * `vertices` holds x and y in pixels, and a positive value that is linear in screen space and larger when nearer. */
static Fragment *rasterise_triangles(const Vector *vertices, const Triangle *triangles, int triangle_count, int size) {
    Fragment *fragments = calloc(size * size, sizeof(Fragment));
    for (int i = 0; i < triangle_count; i++) {
        const int *indices = triangles[i].indices;
        const float *a = vertices[indices[0]].v;
        const float *b = vertices[indices[1]].v;
        const float *c = vertices[indices[2]].v;
        float area = (b[1] - c[1]) * (a[0] - c[0]) + (c[0] - b[0]) * (a[1] - c[1]);
        if (fabsf(area) < 1e-4f) continue;
        int minimum[2], maximum[2];
        for (int k = 0; k < 2; k++) {
            minimum[k] = ceilf(clamp_value(fminf(a[k], fminf(b[k], c[k])), 0, size));
            maximum[k] = floorf(clamp_value(fmaxf(a[k], fmaxf(b[k], c[k])), -1, size - 1));
        }
        for (int y = minimum[1]; y <= maximum[1]; y++) {
            for (int x = minimum[0]; x <= maximum[0]; x++) {
                float u = ((b[1] - c[1]) * (x - c[0]) + (c[0] - b[0]) * (y - c[1])) / area;
                float v = ((c[1] - a[1]) * (x - c[0]) + (a[0] - c[0]) * (y - c[1])) / area;
                if (u < -1e-5f || v < -1e-5f || u + v > 1.00001f) continue;
                float inverse_depth = u * a[2] + v * b[2] + (1 - u - v) * c[2];
                if (inverse_depth > fragments[y * size + x].inverse_depth)
                    fragments[y * size + x] =
                        (Fragment){inverse_depth, {u * a[2] / inverse_depth, v * b[2] / inverse_depth}, i + 1};
            }
        }
    }
    return fragments;
}

/* Return each vertex's unit normal: the area-weighted mean of its triangles' normals. The caller frees the result. */
static Vector *compute_vertex_normals(const Vector *vertices, int vertex_count, const Triangle *triangles,
                                      int triangle_count) {
    Vector *normals = calloc(vertex_count, sizeof(Vector));
    for (int i = 0; i < triangle_count; i++) {
        const int *indices = triangles[i].indices;
        Vector a = subtract_vectors(vertices[indices[1]], vertices[indices[0]]);
        Vector b = subtract_vectors(vertices[indices[2]], vertices[indices[0]]);
        for (int j = 0; j < 3; j++)
            for (int k = 0; k < 3; k++)
                normals[indices[j]].v[k] += a.v[(k + 1) % 3] * b.v[(k + 2) % 3] - a.v[(k + 2) % 3] * b.v[(k + 1) % 3];
    }
    for (int i = 0; i < vertex_count; i++) normals[i] = normalize_vector(normals[i]);
    return normals;
}

/* Return the material of the last decal that covers `point`, or `base_material` if none does. */
static int resolve_material(Vector point, int base_material, const Decal *decals, int decal_count) {
    for (int i = decal_count - 1; i >= 0; i--) {
        const Decal *decal = decals + i;
        float y = point.v[1] - decal->centre[1];
        float z = fabsf(point.v[2]) - decal->centre[2];
        if (fabsf(y) > decal->half_size[1] || fabsf(z) > decal->half_size[2]) continue;
        if (decal->base_material != base_material) continue;
        float x = point.v[0] - decal->centre[0] - decal->shear * y;
        if (fabsf(x) > decal->half_size[0]) continue;
        if (decal->x_period > 0 && evaluate_wave(x / decal->x_period) > .85f) continue;
        if (decal->x_period < 0 && evaluate_noise(point, -1 / decal->x_period) < .1f) continue;
        if (decal->y_period > 0 && evaluate_wave(y / decal->y_period) > 0) continue;
        Vector offset = {{x / decal->half_size[0], y / decal->half_size[1], z / decal->half_size[2]}};
        if (compute_dot(offset, offset) * decal->roundness < 1) return decal->material;
    }
    return base_material;
}

/* Fill two zeroed buffers of `size` * `size` pixels: `colours` with RGB and alpha, and `surface` with the position and
 * the normal in the object's frame. The three vertex arrays hold the same vertices, in the object's frame, on the
 * screen and in the shadow map. */
void render_triangles(const Vector *vertices, const Vector *screen_vertices, const Vector *shadow_map_vertices,
                      int vertex_count, const Triangle *triangles, int triangle_count, const Material *materials,
                      const Decal *decals, int decal_count, const Lighting *lighting, const Vector *environment_map,
                      int size, float *colours, Vector *surface) {
    Fragment *fragments = rasterise_triangles(screen_vertices, triangles, triangle_count, size);
    Fragment *shadow_map = rasterise_triangles(shadow_map_vertices, triangles, triangle_count, SHADOW_MAP_SIZE);
    Vector *normals = compute_vertex_normals(vertices, vertex_count, triangles, triangle_count);
    for (int i = 0; i < size * size; i++) {
        if (!fragments[i].triangle_id) continue;
        const Triangle *triangle = triangles + fragments[i].triangle_id - 1;
        const float *weights = fragments[i].weights;
        Vector point = interpolate_attribute(vertices, triangle->indices, weights);
        Vector normal = normalize_vector(interpolate_attribute(normals, triangle->indices, weights));
        Vector view = normalize_vector(subtract_vectors(lighting->camera_position, point));
        Vector shadow_point = interpolate_attribute(shadow_map_vertices, triangle->indices, weights);
        if (compute_dot(normal, view) < 0) normal = scale_vector(normal, -1);
        const Material *material = materials + resolve_material(point, triangle->material, decals, decal_count);

        int shadow_index = (int)clamp_value(shadow_point.v[1] + .5f, 0, SHADOW_MAP_SIZE - 1) * SHADOW_MAP_SIZE
            + (int)clamp_value(shadow_point.v[0] + .5f, 0, SHADOW_MAP_SIZE - 1);
        float occluder_distance = shadow_map[shadow_index].inverse_depth - shadow_point.v[2];
        float sun_visibility = clamp_value(1.6f - occluder_distance / 3, 0, 1);
        float view_cosine = compute_dot(normal, view);
        float diffuse = lighting->ambient_intensity * (.6f + .3f * normal.v[1] + .3f * view_cosine)
            + lighting->sun_intensity * sun_visibility * fmaxf(compute_dot(normal, lighting->sun_direction), 0);

        Vector reflection = subtract_vectors(scale_vector(normal, 2 * view_cosine), view);
        float specular = fmaxf(compute_dot(reflection, lighting->sun_direction), 0);
        for (int j = 0; j < 5; j++) specular *= specular; /* Phong exponent 32 */
        float coarse_noise = evaluate_noise(point, .9f);
        float pattern_noise = evaluate_noise(point, material->frequency);
        int row = clamp_value(.5f - .6f * reflection.v[1] + .05f * coarse_noise, 0, .99f) * ENVIRONMENT_MAP_SIZE;
        int column = clamp_value(.5f + .25f * (reflection.v[0] + reflection.v[2]) + .07f * point.v[0], 0, .99f)
            * ENVIRONMENT_MAP_SIZE;
        float reflectance = material->gloss * (.22f + .6f * (1 - view_cosine) * (1 - view_cosine));

        float pattern_weight = clamp_value(pattern_noise * 8 - 1, 0, 1);
        float noise_gain = 1 + material->noise * (evaluate_noise(point, material->frequency * 7) + coarse_noise);
        for (int k = 0; k < 3; k++) {
            float albedo = material->colour[k] * (1 - pattern_weight) + material->pattern_colour[k] * pattern_weight;
            colours[4 * i + k] = albedo * noise_gain * diffuse * (1 - reflectance)
                + reflectance * environment_map[row * ENVIRONMENT_MAP_SIZE + column].v[k]
                + .7f * material->gloss * specular * sun_visibility * lighting->sun_intensity;
        }
        colours[4 * i + 3] = 1;
        surface[2 * i] = point;
        surface[2 * i + 1] = normal;
    }
    free(fragments);
    free(shadow_map);
    free(normals);
}
