// Mouse, touch and keys on the view: pan, zoom, and edits to the boxes.

const GRAB_PIXELS = 10;
const KEY_PIXELS = 60;
export const ZOOM_STEP = 1.5;

/** `editable()` gives the Boxes that may be edited now, if any; `edited()` follows each edit. */
export function listenForGestures(viewport, { editable, edited }) {
  const { canvas, camera } = viewport;
  const pointers = new Map();
  let drag = null;

  const place = (event) => [event.offsetX, event.offsetY];
  const grab = (at) => editable()?.grab(camera.toWorld(at), GRAB_PIXELS / camera.scale);

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, place(event));
    drag = pointers.size === 1 ? grab(place(event)) : null;
  });

  canvas.addEventListener("pointermove", (event) => {
    const [from, to] = [pointers.get(event.pointerId), place(event)];
    if (!from) {
      canvas.style.cursor = grab(to) ? "move" : "";
      return;
    }
    pointers.set(event.pointerId, to);
    const other = [...pointers.values()].find((at) => at !== to);
    if (drag) {
      drag(camera.toWorld(to));
      edited();
    } else if (other) {
      viewport.zoom(distance(to, other) / distance(from, other), other);
    } else {
      viewport.pan(to[0] - from[0], to[1] - from[1]);
    }
  });

  canvas.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));

  canvas.addEventListener("dblclick", (event) => {
    if (!editable()) return viewport.zoom(ZOOM_STEP, place(event));
    editable().toggle(camera.toWorld(place(event)));
    edited();
  });

  const zoomByWheel = (event) => {
    event.preventDefault();
    // A pinch on a touchpad arrives as small steps with the control key.
    viewport.zoom(Math.exp(-event.deltaY * (event.ctrlKey ? 0.01 : 0.002)), place(event));
  };
  canvas.addEventListener("wheel", zoomByWheel, { passive: false });

  const keys = {
    ArrowLeft: () => viewport.pan(KEY_PIXELS, 0),
    ArrowRight: () => viewport.pan(-KEY_PIXELS, 0),
    ArrowUp: () => viewport.pan(0, KEY_PIXELS),
    ArrowDown: () => viewport.pan(0, -KEY_PIXELS),
    "+": () => viewport.zoom(ZOOM_STEP),
    "=": () => viewport.zoom(ZOOM_STEP),
    "-": () => viewport.zoom(1 / ZOOM_STEP),
    0: () => viewport.fit(),
  };
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });
}

const distance = ([ax, ay], [bx, by]) => Math.max(1, Math.hypot(ax - bx, ay - by));
