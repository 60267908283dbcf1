// Draws each canvas's point cloud, in the encoding of gallery_page.encode_point_cloud. Dragging rotates it.
for (const canvas of document.querySelectorAll("canvas[data-cloud]")) {
  const bytes = Uint8Array.from(atob(canvas.dataset.cloud), (character) => character.charCodeAt(0));
  const context = canvas.getContext("2d");
  let yaw = 0; // radians
  let pitch = 0;

  const drawPoints = () => {
    const points = [];
    for (let offset = 0; offset < bytes.length; offset += 6) {
      const [x, y, z] = [0, 1, 2].map((axis) => (bytes[offset + axis] - 128) / 64);
      const depth = z * Math.cos(yaw) + x * Math.sin(yaw);
      points.push({
        x: x * Math.cos(yaw) - z * Math.sin(yaw),
        y: y * Math.cos(pitch) - depth * Math.sin(pitch),
        z: depth * Math.cos(pitch) + y * Math.sin(pitch),
        color: `rgb(${bytes.subarray(offset + 3, offset + 6).join()})`,
      });
    }
    context.clearRect(0, 0, canvas.width, canvas.height);
    for (const point of points.sort((a, b) => b.z - a.z)) {
      context.fillStyle = point.color;
      context.fillRect(canvas.width * (0.5 + point.x / 3), canvas.height * (0.5 + point.y / 3), 4, 4);
    }
  };

  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", (event) => {
    if (!event.buttons) return;
    yaw += event.movementX / 60;
    pitch += event.movementY / 60;
    drawPoints();
  });
  drawPoints();
}
